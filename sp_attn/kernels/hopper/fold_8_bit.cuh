// Part of forward.cu: folding 8-bit K/V tiles into a softmax, by the rules of `attention/forward_rounded.py`.

struct Inputs {
  TensorMap k, v;             // `arrange_kernel`'s, with V transposed
  const float* key_scales;    // [batch, kv_heads, padded keys]
  Strided<u32> q;             // its rows are not aligned for the copy engine, so consumers fetch them
  Strided<float> row_scales;  // its base is null if they are part of the keys'
  int rows, padded_keys, kv_heads;
  float gain;
};

struct Buffers {
  Tile<OWNED, HEAD_DIM> q;
  Tile<WALKED, HEAD_DIM> k[STAGES];
  Tile<VALUE_WIDTH, WALKED> v[STAGES];
  float key_scales[STAGES][WALKED];

  void load_queries(const Inputs&, Barrier& barrier, const Walk&) { barrier.arrive_expecting(0); }

  void load_keys(const Inputs& inputs, u32 item, Barrier& barrier, int batch, int head, int tile) {
    barrier.arrive_expecting(sizeof(k[0]) + sizeof(key_scales[0]));
    k[item % STAGES].load(inputs.k, barrier, batch, head, tile * WALKED);
    const float* scales = inputs.key_scales + (i64(batch) * inputs.kv_heads + head) * inputs.padded_keys;
    load_bytes(key_scales[item % STAGES], scales + tile * WALKED, sizeof(key_scales[0]), barrier);
  }

  void load_values(const Inputs& inputs, u32 item, Barrier& barrier, int batch, int head, int tile) {
    barrier.arrive_expecting(sizeof(v[0]));
    v[item % STAGES].load(inputs.v, barrier, batch, head, 0, tile * WALKED);
  }
};

// Copies a consumer's queries to shared memory, and gives its threads their rows' gains.
inline void fetch_queries(const Inputs& inputs, Buffers& buffers, const Walk& walk, int consumer, float (&gains)[2]) {
  constexpr int STEPS = decltype(buffers.q)::STEPS;
  u32 words[4 * STEPS];
  UNROLL for (int side = 0; side < 2; ++side) {
    int row = min(walk.start + 64 * consumer + own_row(side), inputs.rows - 1);
    const u32* line = inputs.q.row(walk.batch, row, walk.head);
    UNROLL for (int half_step = 0; half_step < 2 * STEPS; ++half_step) {
      int word = 4 * half_step + lane() % 4;
      words[2 * half_step + side] = word < HEAD_DIM / 4 ? line[word] : 0;
    }
    gains[side] = inputs.gain * (inputs.row_scales.base ? *inputs.row_scales.row(walk.batch, row, walk.head) : 1);
  }
  meet_warpgroup(consumer);  // all have finished with the last job's
  buffers.q.write(words, 64 * consumer);
  publish_writes();
  meet_warpgroup(consumer);
}

// Four weights in FP8. They are the left operand's columns 4n to 4n + 3, and `arrange_kernel` orders V to match.
inline u32 to_fp8(const float* first_pair, const float* second_pair) {
  u32 word;
  asm("{ .reg .b16 low, high; cvt.rn.satfinite.e4m3x2.f32 low, %2, %1; cvt.rn.satfinite.e4m3x2.f32 high, %4, %3;"
      " mov.b32 %0, {low, high}; }"
      : "=r"(word) : "f"(first_pair[0]), "f"(first_pair[1]), "f"(second_pair[0]), "f"(second_pair[1]));
  return word;
}

// The next tile's dot products are started together with this one's product with V. The softmax takes longer than
// both, so here the consumers take turns at the exponentials.
inline void fold(Softmax& softmax, const Inputs& inputs, Buffers& buffers, Channels& channels, const Turns& turns,
                 const Walk& walk, const Band& band, u32 first_item) {
  channels.release_job();
  float row_gains[2], peak[2] = {FLOOR, FLOOR};
  fetch_queries(inputs, buffers, walk, turns.consumer, row_gains);
  u32 dots[WALKED / 2];

  auto start_dots = [&](u32 item) {
    begin_products();
    UNROLL for (int step = 0; step < decltype(buffers.q)::STEPS; ++step) {
      Operand keys = buffers.k[item % STAGES].along_rows(step);
      score_product(dots, buffers.q.along_rows(step, 64 * turns.consumer), keys, step > 0);
    }
    end_products();
  };

  auto advance = [&](int step, bool is_partial) {
    u32 item = first_item + step;
    float scores[WALKED / 2], gains[2] = {row_gains[0], row_gains[1]};
    UNROLL for (int i = 0; i < WALKED / 2; ++i) {
      float dot = IS_INT8 ? float(int(dots[i])) : __uint_as_float(dots[i]);
      scores[i] = dot * at_column(buffers.key_scales[item % STAGES], i);
    }
    channels.keys.release(item);
    if (is_partial || !POSITIVE_GAIN) {  // a row's gain may be zero, which would make a NaN of -inf
      UNROLL for (int i = 0; i < WALKED / 2; ++i) scores[i] *= gains[side_of(i)];
      gains[0] = gains[1] = 1;
    }
    if (is_partial) band.mask(scores, walk.tile_with_partial_first(step), -infinity());

    float top[2], decay[2];
    find_tops(scores, top);
    UNROLL for (int side = 0; side < 2; ++side) {
      top[side] *= gains[side];
      peak[side] = fmaxf(peak[side], top[side]);
      decay[side] = softmax.move_to(side, fmaxf(top[side], peak[side] - DEEPEST_LEVEL) - LOG2_TOP_WEIGHT);
    }
    turns.take();
    softmax.weigh(scores, gains);
    u32 weights[WALKED / 8];
    UNROLL for (int i = 0; i < WALKED / 8; ++i) {
      const float* pair = scores + i / 2 * 8 + i % 2 * 2;
      weights[i] = to_fp8(pair, pair + 4);
    }
    pin(weights);
    channels.values.wait(item);
    // After the last tile, dot products are made of whatever its slot holds, and dropped. A branch would cost more.
    u32 next = item + (step + 1 < walk.count);
    if (next != item) channels.keys.wait(next);
    turns.pass();

    float of_tile[VALUE_WIDTH / 2];
    begin_products();
    UNROLL for (int i = 0; i < WALKED / STEP; ++i) {
      value_product(of_tile, weights + 4 * i, buffers.v[item % STAGES].along_rows(i), i > 0);
    }
    end_products();
    start_dots(next);
    wait_for_products<1>(of_tile, weights);
    channels.values.release(item);
    UNROLL for (int i = 0; i < VALUE_WIDTH / 2; ++i) {
      softmax.weighted[i] = fmaf(softmax.weighted[i], decay[side_of(i)], of_tile[i]);
    }
    pin(softmax.weighted);
    wait_for_products<0>(dots);
  };

  channels.keys.wait(first_item);
  start_dots(first_item);
  wait_for_products<0>(dots);
  int step = 0;
  ROLLED for (; step < walk.partial(); ++step) advance(step, true);
  ROLLED for (; step < walk.count; ++step) advance(step, false);
}
