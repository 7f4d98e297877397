// The backward kernels. A block owns a key tile and walks query tiles, with the scores transposed: [keys, queries].
//
// One pass gives all three gradients. Many blocks add to the same rows of dq, in an order that varies between runs.
// They add in fp32, to sums that lie in pieces of 64 x 64 in the order of a consumer's registers.

#include "walk.cuh"

constexpr int WIDTH = VALUE_WIDTH;  // of all tiles: 64 or 128
constexpr int PIECE = 64 * 64;
constexpr float LOG2_E = 1.44269504089f;
static_assert(CONSUMERS == 2 && WALKED * WIDTH == 2 * PIECE, "each consumer computes one piece of a tile's dq");

// Of a tile of queries.
struct Statistics {
  float lse[WALKED];    // in base 2
  float delta[WALKED];  // out . dout
};

// [batch, heads, pieces]: those of a head go across its columns first.
struct Sums {
  float* base;
  int pieces, heads;

  float* piece(int batch, int head, int index) const { return base + ((i64(batch) * heads + head) * pieces + index) * PIECE; }

  // Of a thread's four elements from `4 * i` on.
  static int offset(int i) { return warp() * (PIECE / 4) + i * 128 + lane() * 4; }

  static void add(float* piece, const float* x) {
    UNROLL for (int i = 0; i < 8; ++i, x += 4) {
      asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};"
                   ::"l"(piece + offset(i)), "f"(x[0]), "f"(x[1]), "f"(x[2]), "f"(x[3]) : "memory");
    }
  }
};

// One block for each tile of queries. It finds their statistics and clears their sums.
extern "C" __global__ void __launch_bounds__(256) hopper_prepare(
    Strided<u16> out, Strided<u16> dout, Strided<float> lse, const int* first_keys, const int* key_stops, Sizes sizes,
    Statistics* statistics, Sums dq) {
  int tiles = divide_up(sizes.rows, WALKED);
  int tile = blockIdx.x % tiles, head = blockIdx.x / tiles % sizes.heads, batch = blockIdx.x / tiles / sizes.heads;
  constexpr int PER_ROW = WIDTH / 8;  // threads
  int column = threadIdx.x % PER_ROW * 8;
  float deltas[WALKED * PER_ROW / 256] = {};
  UNROLL for (int i = 0; i < WALKED * PER_ROW / 256; ++i) {
    int row = tile * WALKED + (i * 256 + threadIdx.x) / PER_ROW;
    if (row < sizes.rows && column < VALUE_DIM) {
      struct alignas(16) Eight { u16 values[8]; };
      Eight a = *reinterpret_cast<const Eight*>(out.row(batch, row, head) + column);
      Eight b = *reinterpret_cast<const Eight*>(dout.row(batch, row, head) + column);
      UNROLL for (int j = 0; j < 8; ++j) deltas[i] += widened(a.values[j]) * widened(b.values[j]);
    }
  }
  float4* sums = reinterpret_cast<float4*>(dq.piece(batch, head, 2 * tile));
  UNROLL for (int i = 0; i < 2 * PIECE / 4 / 256; ++i) sums[i * 256 + threadIdx.x] = {0, 0, 0, 0};

  __shared__ float delta_of_row[WALKED];
  UNROLL for (int i = 0; i < WALKED * PER_ROW / 256; ++i) {
    UNROLL for (int bit = 1; bit < PER_ROW; bit *= 2) deltas[i] += __shfl_xor_sync(~0u, deltas[i], bit);
    if (column == 0) delta_of_row[(i * 256 + threadIdx.x) / PER_ROW] = deltas[i];
  }
  __syncthreads();
  if (threadIdx.x < WALKED) {
    // An LSE of +inf gives gap rows and padding zero weight, even in tiles that are not masked.
    int row = tile * WALKED + threadIdx.x;
    bool is_live = row < sizes.rows && first_keys[row] < key_stops[row];
    statistics[blockIdx.x].lse[threadIdx.x] = is_live ? *lse.row(batch, row, head) * LOG2_E : infinity();
    statistics[blockIdx.x].delta[threadIdx.x] = is_live ? delta_of_row[threadIdx.x] : 0;
  }
}

// One warpgroup for each piece.
extern "C" __global__ void __launch_bounds__(WARPGROUP) hopper_finish(Sums sums, Output gradient, float factor) {
  int index = blockIdx.x % sums.pieces, head = blockIdx.x / sums.pieces % sums.heads;
  int batch = blockIdx.x / sums.pieces / sums.heads;
  const float* piece = sums.piece(batch, head, index);
  float x[32];
  UNROLL for (int i = 0; i < 8; ++i) {
    reinterpret_cast<float4*>(x)[i] = *reinterpret_cast<const float4*>(piece + Sums::offset(i));
  }
  gradient.store(x, {factor, factor}, batch, head, index / (WIDTH / 64) * 64, index % (WIDTH / 64) * 64);
}

struct Inputs {
  TensorMap q, k, v, dout;
  const Statistics* statistics;
  float gain, scale;
  int members, parts;  // see backward_jobs.py
};

// dk and dv have sums only if several blocks share a key tile.
struct Gradients {
  Sums dq, dk_sums, dv_sums;
  Output dk, dv;
};

struct Shared {
  Tile<OWNED, 2 * WIDTH> k, v;
  Tile<WALKED, 2 * WIDTH> q[STAGES], dout[STAGES];
  Tile<OWNED, 2 * WALKED> dscores[2];  // a consumer needs those of all keys for dq
  float staged[BULK_ADD ? 2 * PIECE : 4];
  Statistics statistics[STAGES];
  Barrier owned;
  Channel<STAGES> queries;
  Channel<2> exchange;
};

inline void produce(Shared& shared, const Inputs& inputs, const Walk& walk, const Sizes& sizes) {
  int first_head = walk.head * inputs.members;
  shared.owned.arrive_expecting(sizeof(shared.k) + sizeof(shared.v));
  shared.k.load(inputs.k, shared.owned, walk.batch, first_head / sizes.group(), walk.start);
  shared.v.load(inputs.v, shared.owned, walk.batch, first_head / sizes.group(), walk.start);
  u32 item = 0;
  for (int head = first_head; head < first_head + inputs.members; ++head) {
    const Statistics* of_head = inputs.statistics + (i64(walk.batch) * sizes.heads + head) * divide_up(sizes.rows, WALKED);
    _Pragma("unroll 1") for (int tile = walk.first_tile; tile < walk.first_tile + walk.count; ++tile, ++item) {
      Barrier& barrier = shared.queries.claim(item);
      int slot = item % STAGES;
      barrier.arrive_expecting(sizeof(shared.q[0]) + sizeof(shared.dout[0]) + sizeof(Statistics));
      shared.q[slot].load(inputs.q, barrier, walk.batch, head, tile * WALKED);
      shared.dout[slot].load(inputs.dout, barrier, walk.batch, head, tile * WALKED);
      load_bytes(&shared.statistics[slot], of_head + tile, sizeof(Statistics), barrier);
    }
  }
}

// A tile's dq is computed one step late, so that neither consumer waits for the other's half of its dscores.
inline void consume(Shared& shared, const Inputs& inputs, const Gradients& gradients, const BandTiles& tiles,
                    const Walk& walk, const Sizes& sizes, int consumer) {
  int first_key = 64 * consumer, first_head = walk.head * inputs.members;
  Band band(tiles, walk.start + first_key);
  // The copy engine's zeros after the last key would get a weight, which can overflow.
  int full = walk.start + OWNED <= sizes.keys ? walk.full : 0;
  UNROLL for (int side = 0; side < 2; ++side) {
    if (walk.start + first_key + own_row(side) >= sizes.keys) band.stop[side] = band.first[side];
  }
  Turns turns(consumer);
  float dk[WIDTH / 2] = {}, dv[WIDTH / 2] = {};
  float* dq_piece = nullptr;
  u32 values[WIDTH / 4];

  auto start_dq = [&](float (&dq)[32], u32 item) {
    begin_products();
    UNROLL for (int step = 0; step < OWNED / 16; ++step) {
      Operand dscores = shared.dscores[item % 2].down_columns(step, WIDTH == 64 ? consumer : 0);
      product<DOWN, DOWN>(dq, dscores, shared.k.down_columns(step, WIDTH == 64 ? 0 : consumer), step > 0);
    }
    end_products();
  };
  auto add_dq = [&](const float (&dq)[32], u32 item) {
    shared.exchange.release(item);
    if (!BULK_ADD) return Sums::add(dq_piece, dq);
    float* staged = shared.staged + consumer * PIECE;
    asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
    __syncwarp();
    UNROLL for (int i = 0; i < 8; ++i) {
      *reinterpret_cast<float4*>(staged + Sums::offset(i)) = {dq[4 * i], dq[4 * i + 1], dq[4 * i + 2], dq[4 * i + 3]};
    }
    publish_writes();
    __syncwarp();
    if (lane() == 0) {
      asm volatile("cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2; cp.async.bulk.commit_group;"
                   ::"l"(dq_piece + Sums::offset(0)), "r"(shared_address(staged + Sums::offset(0))), "n"(PIECE) : "memory");
    }
  };

  auto advance = [&](u32 item, int tile, bool is_first) {
    int slot = item % STAGES;
    auto &q = shared.q[slot], &dout = shared.dout[slot];
    float weights[WALKED / 2], dscores[WALKED / 2];
    shared.queries.wait(item);
    turns.take();
    begin_products();
    UNROLL for (int step = 0; step < divide_up(HEAD_DIM, 16); ++step) {
      product<ALONG, ALONG>(weights, shared.k.along_rows(step, first_key), q.along_rows(step), step > 0);
    }
    end_products();
    begin_products();
    UNROLL for (int step = 0; step < divide_up(VALUE_DIM, 16); ++step) {
      if (PASS_EARLY && step == divide_up(VALUE_DIM, 16) - PASS_EARLY) turns.pass();
      if (step < HELD) product<ALONG>(dscores, values + 4 * step, dout.along_rows(step), step > 0);
      else product<ALONG, ALONG>(dscores, shared.v.along_rows(step, first_key), dout.along_rows(step), step > 0);
    }
    end_products();
    if (!PASS_EARLY) turns.pass();

    auto of_column = [](const float* row, int i) {
      float2 pair = *reinterpret_cast<const float2*>(row + first_column() + column_offset(i) / 2 * 2);
      return i % 2 ? pair.y : pair.x;
    };
    wait_for_products<1>(weights);
    UNROLL for (int i = 0; i < WALKED / 2; ++i) {
      weights[i] = quick_exp2(fmaf(weights[i], inputs.gain, -of_column(shared.statistics[slot].lse, i)));
    }
    if (u32(tile - walk.first_full) >= u32(full)) band.mask(weights, tile, 0);
    pin(weights);
    u32 narrow_weights[WALKED / 4], narrow_dscores[WALKED / 4];
    auto start_dv = [&] {
      pin(narrow_weights);
      pin(dv);
      begin_products();
      UNROLL for (int step = 0; step < WALKED / 16; ++step) {
        product<DOWN>(dv, narrow_weights + 4 * step, dout.down_columns(step), true);
      }
    };
    if (EARLY_DV) {
      narrow(weights, narrow_weights);
      start_dv();
      end_products();
    }
    wait_for_products<EARLY_DV>(dscores);
    UNROLL for (int i = 0; i < WALKED / 2; ++i) {
      dscores[i] = weights[i] * (dscores[i] - of_column(shared.statistics[slot].delta, i));
    }
    if (!EARLY_DV) narrow(weights, narrow_weights);
    narrow(dscores, narrow_dscores);
    auto share = [&] {
      Barrier& written = shared.exchange.claim(item);
      shared.dscores[item % 2].write(narrow_dscores, first_key);
      publish_writes();
      written.arrive_as_warp();
    };
    if (!LATE_SHARE) share();

    if (!is_first) shared.exchange.wait(item - 1);
    if (!EARLY_DV) pin(narrow_weights), pin(dv);
    pin(narrow_dscores);
    pin(dk);
    float dq[32];
    turns.take();
    if (!is_first) start_dq(dq, item - 1);
    if (EARLY_DV) begin_products();
    else start_dv();
    UNROLL for (int step = 0; step < WALKED / 16; ++step) {
      if (PASS_EARLY && step == WALKED / 16 - PASS_EARLY) turns.pass();
      product<DOWN>(dk, narrow_dscores + 4 * step, q.down_columns(step), true);
    }
    end_products();
    if (!PASS_EARLY) turns.pass();
    if (LATE_SHARE) share();
    if (!is_first) {
      wait_for_products<1>(dq);
      add_dq(dq, item - 1);
    }
    wait_for_products<0>(dk, dv, narrow_weights, narrow_dscores);
    shared.queries.release(item);
  };

  if (u32 items = walk.count * inputs.members) {
    shared.owned.wait_for_phase(0);
    if (HELD) shared.v.read(values, first_key);
    int head = first_head, tile = walk.first_tile;
    advance(0, tile, true);
    dq_piece = gradients.dq.piece(walk.batch, head, 2 * tile + consumer);
    _Pragma("unroll 1") for (u32 item = 1; item < items; ++item) {
      if (++tile == walk.first_tile + walk.count) tile = walk.first_tile, ++head;
      advance(item, tile, false);
      dq_piece = gradients.dq.piece(walk.batch, head, 2 * tile + consumer);
    }
    float dq[32];
    shared.exchange.wait(items - 1);
    start_dq(dq, items - 1);
    wait_for_products<0>(dq);
    add_dq(dq, items - 1);
  }

  int kv_head = first_head / sizes.group(), row = walk.start + first_key;
  if (!gradients.dk_sums.base) {
    gradients.dk.store(dk, {inputs.scale, inputs.scale}, walk.batch, kv_head, row);
    gradients.dv.store(dv, {1, 1}, walk.batch, kv_head, row);
  } else if (walk.count > 0) {
    UNROLL for (int panel = 0; panel < WIDTH / 64; ++panel) {
      int index = row / 64 * (WIDTH / 64) + panel;
      Sums::add(gradients.dk_sums.piece(walk.batch, kv_head, index), dk + 32 * panel);
      Sums::add(gradients.dv_sums.piece(walk.batch, kv_head, index), dv + 32 * panel);
    }
  }
  if (BULK_ADD) asm volatile("cp.async.bulk.wait_group 0;" ::: "memory");
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) hopper_backward(
    const __grid_constant__ Inputs inputs, const __grid_constant__ Gradients gradients, BandTiles tiles, Sizes sizes) {
  Shared& shared = shared_memory<Shared>();
  if (threadIdx.x == 0) {
    shared.owned.init(1);
    shared.queries.init();
    shared.exchange.init(CONSUMER_WARPS);
    publish_writes();
  }
  Walk walk = tiles.open(blockIdx.x / inputs.parts, sizes.keys, sizes.batch, sizes.heads / inputs.members, 1);
  walk = walk.part(blockIdx.x % inputs.parts, inputs.parts).for_whole_warp();
  __syncthreads();

  int consumer = consumer_index();
  if (consumer < 0) {
    become_producer();
    if (threadIdx.x == 0 && walk.count > 0) produce(shared, inputs, walk, sizes);
  } else {
    become_consumer();
    consume(shared, inputs, gradients, tiles, walk, sizes, consumer);
  }
}
