// Part of forward.cu: folding 16-bit K/V tiles into a softmax.

struct Inputs {
  TensorMap q, k, v;
  float gain;  // from a dot product to a logit in base 2
};

struct Buffers {
  Tile<OWNED, 2 * HEAD_DIM> q;
  Tile<WALKED, 2 * HEAD_DIM> k[STAGES];
  Tile<WALKED, 2 * VALUE_WIDTH> v[STAGES];

  void load_queries(const Inputs& inputs, Barrier& barrier, const Walk& walk) {
    barrier.arrive_expecting(sizeof(q));
    q.load(inputs.q, barrier, walk.batch, walk.head, walk.start);
  }

  void load_keys(const Inputs& inputs, u32 item, Barrier& barrier, int batch, int head, int tile) {
    barrier.arrive_expecting(sizeof(k[0]));
    k[item % STAGES].load(inputs.k, barrier, batch, head, tile * WALKED);
  }

  void load_values(const Inputs& inputs, u32 item, Barrier& barrier, int batch, int head, int tile) {
    barrier.arrive_expecting(sizeof(v[0]));
    v[item % STAGES].load(inputs.v, barrier, batch, head, tile * WALKED);
  }
};

// Turns dot products into weights, and gives the factors by which the rows' earlier sums shrink.
inline void weigh(float (&x)[WALKED / 2], Softmax& softmax, float gain, float (&decay)[2]) {
  float top[2] = {x[0], x[2]};
  UNROLL for (int i = 0; i < WALKED / 2; ++i) top[side_of(i)] = fmaxf(top[side_of(i)], x[i]);
  UNROLL for (int side = 0; side < 2; ++side) {
    float level = fmaxf(softmax.level[side], quad_max(top[side]) * gain);
    decay[side] = quick_exp2(softmax.level[side] - level);
    softmax.level[side] = level;
    softmax.total[side] *= decay[side];
  }
  UNROLL for (int i = 0; i < WALKED / 2; ++i) {
    x[i] = quick_exp2(fmaf(x[i], gain, -softmax.level[side_of(i)]));
    softmax.total[side_of(i)] += x[i];
  }
}

// A tile's scores are started together with the previous tile's product with V, which runs during their softmax.
inline void fold(Softmax& softmax, const Inputs& inputs, Buffers& buffers, Channels& channels, const Turns& turns,
                 const Walk& walk, const Band& band, u32 first_item) {
  constexpr int DIM_STEPS = decltype(buffers.q)::STEPS;
  float scores[WALKED / 2], decay[2];
  u32 weights[WALKED / 4], queries[4 * DIM_STEPS];
  if (RESIDENT) {
    buffers.q.read(queries, 64 * turns.consumer);
    channels.jobs.release(0);
  }

  auto start_scores = [&](u32 item, bool in_turn) {
    Operand keys[DIM_STEPS], rows[DIM_STEPS];
    auto describe = [&](int step) {
      keys[step] = buffers.k[item % STAGES].along_rows(step);
      rows[step] = buffers.q.along_rows(step, 64 * turns.consumer);
    };
    if (DESC == 2) { UNROLL for (int step = 0; step < DIM_STEPS; ++step) describe(step); }
    if (in_turn) turns.take();
    begin_products();
    UNROLL for (int step = 0; step < DIM_STEPS; ++step) {
      if (DESC != 2) describe(step);
      if (RESIDENT) product<ALONG>(scores, queries + 4 * step, keys[step], step > 0);
      else product<ALONG, ALONG>(scores, rows[step], keys[step], step > 0);
    }
    end_products();
  };
  auto start_values = [&](u32 item, bool in_turn) {
    if (!in_turn || !EARLY_V) channels.values.wait(item);
    pin(softmax.weighted);
    pin(weights);
    begin_products();
    UNROLL for (int step = 0; step < WALKED / 16; ++step) {
      if (in_turn && PASS_EARLY && step == WALKED / 16 - PASS_EARLY) turns.pass();
      product<DOWN>(softmax.weighted, weights + 4 * step, buffers.v[item % STAGES].down_columns(step), true);
    }
    end_products();
    if (in_turn && !PASS_EARLY) turns.pass();
  };
  auto weigh_scores = [&](int step, bool is_partial) {
    if (!POSITIVE_GAIN) {  // it would turn the order of the scores, or make a NaN of -inf
      UNROLL for (int i = 0; i < WALKED / 2; ++i) scores[i] *= inputs.gain;
    }
    if (is_partial) band.mask(scores, walk.tile_with_partial_first(step), -infinity());
    weigh(scores, softmax, POSITIVE_GAIN ? inputs.gain : 1, decay);
  };
  auto advance = [&](int step, bool is_partial) {
    u32 item = first_item + step;
    channels.keys.wait(item);
    if (EARLY_V) channels.values.wait(item - 1);
    start_scores(item, true);
    if (LATE_DECAY) {
      UNROLL for (int i = 0; i < VALUE_WIDTH / 2; ++i) softmax.weighted[i] *= decay[side_of(i)];
    }
    start_values(item - 1, true);
    wait_for_products<1>(scores);
    channels.keys.release(item);
    if (SPLIT) {
      if (is_partial) band.mask(scores, walk.tile_with_partial_first(step), -infinity());
      auto level = [&](int side) {
        float top = scores[2 * side];
        UNROLL for (int i = 0; i < WALKED / 2; ++i) if (side_of(i) == side) top = fmaxf(top, scores[i]);
        float level = fmaxf(softmax.level[side], quad_max(top) * inputs.gain);
        decay[side] = quick_exp2(softmax.level[side] - level);
        softmax.level[side] = level;
        softmax.total[side] *= decay[side];
      };
      auto exps = [&](int from, int to) {
        UNROLL for (int n = from; n < to; ++n) {
          int side = n / (WALKED / 4), m = n % (WALKED / 4), i = m / 2 * 4 + m % 2 + 2 * side;
          scores[i] = quick_exp2(fmaf(scores[i], inputs.gain, -softmax.level[side]));
        }
      };
      level(0);
      level(1);
      exps(0, SPLIT);
      channels.values.wait(item - 1);
      wait_for_products<0>(softmax.weighted, weights);
      channels.values.release(item - 1);
      exps(SPLIT, WALKED / 2);
      UNROLL for (int i = 0; i < WALKED / 2; ++i) softmax.total[side_of(i)] += scores[i];
      narrow(scores, weights);
      UNROLL for (int i = 0; i < VALUE_WIDTH / 2; ++i) softmax.weighted[i] *= decay[side_of(i)];
      return;
    }
    weigh_scores(step, is_partial);
    pin(scores);
    if (FENCE) channels.values.wait(item - 1);  // long over, but the assembler moves no wait for products above a loop
    wait_for_products<0>(softmax.weighted, weights);
    channels.values.release(item - 1);
    narrow(scores, weights);
    if (!LATE_DECAY && (!SKIP_DECAY || __any_sync(~0u, decay[0] != 1 || decay[1] != 1))) {
      UNROLL for (int i = 0; i < VALUE_WIDTH / 2; ++i) softmax.weighted[i] *= decay[side_of(i)];
    }
  };

  if (SEQUENTIAL) {
    auto alone = [&](int step, bool is_partial) {
      u32 item = first_item + step;
      channels.keys.wait(item);
      start_scores(item, true);
      turns.pass();
      wait_for_products<0>(scores);
      channels.keys.release(item);
      if (step == walk.count - 1) channels.jobs.release(0);
      weigh_scores(step, is_partial);
      narrow(scores, weights);
      UNROLL for (int i = 0; i < VALUE_WIDTH / 2; ++i) softmax.weighted[i] *= decay[side_of(i)];
      start_values(item, false);
      wait_for_products<0>(softmax.weighted, weights);
      channels.values.release(item);
    };
    int step = 0;
    _Pragma("unroll 1") for (; step < walk.partial(); ++step) alone(step, true);
    _Pragma("unroll 1") for (; step < walk.count; ++step) alone(step, false);
    return;
  }
  channels.keys.wait(first_item);
  start_scores(first_item, false);
  wait_for_products<0>(scores);
  channels.keys.release(first_item);
  weigh_scores(0, walk.partial() > 0);
  narrow(scores, weights);

  int step = 1;
  _Pragma("unroll 1") for (; step < walk.partial(); ++step) advance(step, true);
  _Pragma("unroll 1") for (; step < walk.count; ++step) advance(step, false);
  if (!RESIDENT) channels.jobs.release(0);

  u32 last_item = first_item + walk.count - 1;
  if (LATE_DECAY) {
    UNROLL for (int i = 0; i < VALUE_WIDTH / 2; ++i) softmax.weighted[i] *= decay[side_of(i)];
  }
  start_values(last_item, false);
  wait_for_products<0>(softmax.weighted, weights);
  channels.values.release(last_item);
}
