// Part of forward.cu: folding 8-bit K/V tiles into a softmax, by the rules of `attention/forward_rounded.py`.

constexpr float DEEPEST_LEVEL = 40;  // below the row's peak, in base 2. It keeps the sums within fp32's range

struct Inputs {
  TensorMap k, v;             // `arrange_kernel`'s, with V transposed
  const float* key_scales;    // [batch, kv_heads, padded keys]
  Strided<u32> q;             // its rows are not aligned for the copy engine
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

struct Queries {
  static constexpr int STEPS = divide_up(HEAD_DIM, STEP);
  u32 words[4 * STEPS];
  float gains[2];

  Queries(const Inputs& inputs, const Walk& walk, int consumer) {
    UNROLL for (int side = 0; side < 2; ++side) {
      int row = min(walk.start + 64 * consumer + own_row(side), inputs.rows - 1);
      const u32* line = inputs.q.row(walk.batch, row, walk.head);
      UNROLL for (int half_step = 0; half_step < 2 * STEPS; ++half_step) {
        int word = 4 * half_step + lane() % 4;
        words[2 * half_step + side] = word < HEAD_DIM / 4 ? line[word] : 0;
      }
      gains[side] = inputs.gain * (inputs.row_scales.base ? *inputs.row_scales.row(walk.batch, row, walk.head) : 1);
    }
  }
};

// Four weights in FP8. They are the left operand's columns 4n to 4n + 3, and `arrange_kernel` orders V to match.
inline u32 to_fp8(const float* first_pair, const float* second_pair) {
  u32 word;
  asm("{ .reg .b16 low, high; cvt.rn.satfinite.e4m3x2.f32 low, %2, %1; cvt.rn.satfinite.e4m3x2.f32 high, %4, %3;"
      " mov.b32 %0, {low, high}; }"
      : "=r"(word) : "f"(first_pair[0]), "f"(first_pair[1]), "f"(second_pair[0]), "f"(second_pair[1]));
  return word;
}

inline void fold(Softmax& softmax, const Inputs& inputs, Buffers& buffers, Channels& channels, const Turns& turns,
                 const Walk& walk, const Band& band, u32 first_item) {
  channels.jobs.release(0);
  Queries queries(inputs, walk, turns.consumer);
  float peak[2] = {FLOOR, FLOOR};

  if (!RESIDENT) {
    asm volatile("bar.sync %0, 128;" ::"r"(8 + turns.consumer) : "memory");
    buffers.q.write(queries.words, 64 * turns.consumer);
    publish_writes();
    asm volatile("bar.sync %0, 128;" ::"r"(8 + turns.consumer) : "memory");
  }

  u32 next_dots[WALKED / 2];
  auto start_dots = [&](u32 (&dots)[WALKED / 2], u32 item) {
    begin_products();
    UNROLL for (int i = 0; i < Queries::STEPS; ++i) {
      if (RESIDENT) score_product(dots, queries.words + 4 * i, buffers.k[item % STAGES].along_rows(i), i > 0);
      else score_product(dots, buffers.q.along_rows(i, 64 * turns.consumer), buffers.k[item % STAGES].along_rows(i), i > 0);
    }
    end_products();
  };
  if (OVERLAP) {
    channels.keys.wait(first_item);
    start_dots(next_dots, first_item);
    wait_for_products<0>(next_dots);
  }

  auto advance = [&](int step, bool is_partial) {
    u32 item = first_item + step, own_dots[WALKED / 2];
    auto& dots = OVERLAP ? next_dots : own_dots;
    if (!OVERLAP) {
      channels.keys.wait(item);
      start_dots(dots, item);
      wait_for_products<0>(dots);
    }
    if (TURN_AT != 1) turns.take();

    float x[WALKED / 2];
    const float* key_scales = buffers.key_scales[item % STAGES] + first_column();
    UNROLL for (int i = 0; i < WALKED / 2; ++i) {
      float2 scales = *reinterpret_cast<const float2*>(key_scales + column_offset(i) / 2 * 2);
      x[i] = (IS_INT8 ? float(int(dots[i])) : __uint_as_float(dots[i])) * (i % 2 ? scales.y : scales.x);
    }
    channels.keys.release(item);
    float gains[2] = {queries.gains[0], queries.gains[1]};
    if (is_partial || !POSITIVE_GAIN) {
      UNROLL for (int i = 0; i < WALKED / 2; ++i) x[i] *= gains[side_of(i)];
      gains[0] = gains[1] = 1;
    }
    if (is_partial) band.mask(x, walk.tile_with_partial_first(step), -infinity());

    float top[2] = {x[0], x[2]}, decay[2];
    UNROLL for (int i = 0; i < WALKED / 2; ++i) top[side_of(i)] = fmaxf(top[side_of(i)], x[i]);
    UNROLL for (int side = 0; side < 2; ++side) {
      top[side] = quad_max(top[side]) * gains[side];
      peak[side] = fmaxf(peak[side], top[side]);
      float level = fmaxf(top[side], peak[side] - DEEPEST_LEVEL) - LOG2_TOP_WEIGHT;
      decay[side] = quick_exp2(softmax.level[side] - level);
      softmax.level[side] = level;
      softmax.total[side] *= decay[side];
    }
    if (TURN_AT == 0) turns.pass();
    if (TURN_AT == 1) turns.take();
    UNROLL for (int i = 0; i < WALKED / 2; ++i) {
      x[i] = quick_exp2(fmaf(x[i], gains[side_of(i)], -softmax.level[side_of(i)]));
      softmax.total[side_of(i)] += x[i];
    }
    u32 weights[WALKED / 8];
    UNROLL for (int i = 0; i < WALKED / 8; ++i) {
      const float* pair = x + i / 2 * 8 + i % 2 * 2;
      weights[i] = to_fp8(pair, pair + 4);
    }

    pin(weights);
    channels.values.wait(item);
    u32 next = item + (step + 1 < walk.count);
    if (OVERLAP && next != item) channels.keys.wait(next);
    if (TURN_AT) turns.pass();
    UNROLL for (int part = 0; part < PARTS; ++part) {
      constexpr int COUNT = VALUE_WIDTH / 2 / PARTS;
      float of_tile[COUNT];
      begin_products();
      UNROLL for (int i = 0; i < WALKED / STEP; ++i) {
        value_product(of_tile, weights + 4 * i, buffers.v[item % STAGES].along_rows(i, 2 * COUNT * part), i > 0);
      }
      end_products();
      if (OVERLAP && part == PARTS - 1) {
        start_dots(dots, next);  // after the last tile, for nothing
        wait_for_products<1>(of_tile, weights);
      } else {
        wait_for_products<0>(of_tile, weights);
      }
      if (part == PARTS - 1) channels.values.release(item);
      UNROLL for (int i = 0; i < COUNT; ++i) {
        float& sum = softmax.weighted[COUNT * part + i];
        sum = fmaf(sum, decay[side_of(i)], of_tile[i]);
      }
      pin(softmax.weighted);
    }
    if (OVERLAP) wait_for_products<0>(dots);
  };

  int step = 0;
  _Pragma("unroll 1") for (; step < walk.partial(); ++step) advance(step, true);
  _Pragma("unroll 1") for (; step < walk.count; ++step) advance(step, false);
}
