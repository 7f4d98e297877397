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

// A tile's scores are started together with the previous tile's product with V, which runs during their softmax.
inline void fold(Softmax& softmax, const Inputs& inputs, Buffers& buffers, Channels& channels, const Turns& turns,
                 const Walk& walk, const Band& band, u32 first_item) {
  float scores[WALKED / 2], decay[2];
  u32 weights[WALKED / 4];

  auto start_scores = [&](u32 item) {
    begin_products();
    UNROLL for (int step = 0; step < decltype(buffers.q)::STEPS; ++step) {
      Operand keys = buffers.k[item % STAGES].along_rows(step);
      product<ALONG, ALONG>(scores, buffers.q.along_rows(step, 64 * turns.consumer), keys, step > 0);
    }
    end_products();
  };

  auto start_values = [&](u32 item) {
    channels.values.wait(item);
    pin(softmax.weighted);
    pin(weights);
    begin_products();
    UNROLL for (int step = 0; step < WALKED / 16; ++step) {
      product<DOWN>(softmax.weighted, weights + 4 * step, buffers.v[item % STAGES].down_columns(step), true);
    }
    end_products();
  };

  auto weigh_scores = [&](int step, bool is_partial) {
    float gain = inputs.gain;
    if (!POSITIVE_GAIN) {  // applied later, it would turn the order of the scores, or make a NaN of -inf
      UNROLL for (int i = 0; i < WALKED / 2; ++i) scores[i] *= gain;
      gain = 1;
    }
    if (is_partial) band.mask(scores, walk.tile_with_partial_first(step), -infinity());
    float top[2];
    find_tops(scores, top);
    UNROLL for (int side = 0; side < 2; ++side) {
      decay[side] = softmax.move_to(side, fmaxf(softmax.level[side], top[side] * gain));
    }
    softmax.weigh(scores, {gain, gain});
  };

  auto advance = [&](int step, bool is_partial) {
    u32 item = first_item + step;
    channels.keys.wait(item);
    turns.take();
    start_scores(item);
    start_values(item - 1);
    turns.pass();
    wait_for_products<1>(scores);
    channels.keys.release(item);
    weigh_scores(step, is_partial);
    pin(scores);
    wait_for_products<0>(softmax.weighted, weights);
    channels.values.release(item - 1);
    narrow(scores, weights);
    UNROLL for (int i = 0; i < VALUE_WIDTH / 2; ++i) softmax.weighted[i] *= decay[side_of(i)];
  };

  channels.keys.wait(first_item);
  start_scores(first_item);
  wait_for_products<0>(scores);
  channels.keys.release(first_item);
  weigh_scores(0, walk.partial() > 0);
  narrow(scores, weights);

  int step = 1;
  ROLLED for (; step < walk.partial(); ++step) advance(step, true);
  ROLLED for (; step < walk.count; ++step) advance(step, false);
  channels.release_job();

  u32 last_item = first_item + walk.count - 1;
  start_values(last_item);
  wait_for_products<0>(softmax.weighted, weights);
  channels.values.release(last_item);
}
