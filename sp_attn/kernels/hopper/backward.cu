// The backward kernel. A block owns a key tile and walks query tiles, with the scores transposed: [keys, queries].
//
// One pass gives all three gradients. Many blocks add to the same rows of dq, in an order that varies between runs.

#include "sums.cuh"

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
  float staged_dq[CONSUMERS][PIECE];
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
    i64 sequence = i64(walk.batch) * sizes.heads + head;
    const Statistics* of_head = inputs.statistics + sequence * divide_up(sizes.rows, WALKED);
    ROLLED for (int tile = walk.first_tile; tile < walk.first_tile + walk.count; ++tile, ++item) {
      Barrier& barrier = shared.queries.claim(item);
      int slot = item % STAGES;
      barrier.arrive_expecting(sizeof(shared.q[0]) + sizeof(shared.dout[0]) + sizeof(Statistics));
      shared.q[slot].load(inputs.q, barrier, walk.batch, head, tile * WALKED);
      shared.dout[slot].load(inputs.dout, barrier, walk.batch, head, tile * WALKED);
      load_bytes(&shared.statistics[slot], of_head + tile, sizeof(Statistics), barrier);
    }
  }
}

// A consumer's gradients for its 64 keys.
struct KeyGradients {
  float dk[WIDTH / 2] = {}, dv[WIDTH / 2] = {};
};

// A tile's dq is computed one step late, so that neither consumer waits for the other's half of its dscores.
inline void walk_queries(KeyGradients& own, Shared& shared, const Inputs& inputs, const Sums& dq_sums, Band band,
                         const Walk& walk, int keys, int consumer) {
  int first_key = 64 * consumer;
  // The copy engine's zeros after the last key would get a weight, which can overflow.
  int full = walk.start + OWNED <= keys ? walk.full : 0;
  UNROLL for (int side = 0; side < 2; ++side) {
    if (walk.start + first_key + own_row(side) >= keys) band.stop[side] = band.first[side];
  }
  float* dq_piece = nullptr;  // of the previous tile

  // The consumers divide dq by columns, or at a width of 64 by rows.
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
    Sums::start_adding(dq_piece, dq, shared.staged_dq[consumer]);
  };

  auto advance = [&](u32 item, int head, int tile, bool is_first) {
    int slot = item % STAGES;
    auto &q = shared.q[slot], &dout = shared.dout[slot];
    float weights[WALKED / 2], dscores[WALKED / 2];  // first the dot products, and the weights' gradients
    shared.queries.wait(item);
    begin_products();
    UNROLL for (int step = 0; step < divide_up(HEAD_DIM, 16); ++step) {
      product<ALONG, ALONG>(weights, shared.k.along_rows(step, first_key), q.along_rows(step), step > 0);
    }
    end_products();
    begin_products();
    UNROLL for (int step = 0; step < divide_up(VALUE_DIM, 16); ++step) {
      product<ALONG, ALONG>(dscores, shared.v.along_rows(step, first_key), dout.along_rows(step), step > 0);
    }
    end_products();

    wait_for_products<1>(weights);
    UNROLL for (int i = 0; i < WALKED / 2; ++i) {
      weights[i] = quick_exp2(fmaf(weights[i], inputs.gain, -at_column(shared.statistics[slot].lse, i)));
    }
    if (tile < walk.first_full || tile >= walk.first_full + full) band.mask(weights, tile, 0);
    pin(weights);
    wait_for_products<0>(dscores);
    UNROLL for (int i = 0; i < WALKED / 2; ++i) {
      dscores[i] = weights[i] * (dscores[i] - at_column(shared.statistics[slot].delta, i));
    }
    u32 narrow_weights[WALKED / 4], narrow_dscores[WALKED / 4];
    narrow(weights, narrow_weights);
    narrow(dscores, narrow_dscores);

    if (!is_first) shared.exchange.wait(item - 1);
    pin(narrow_weights), pin(narrow_dscores), pin(own.dv), pin(own.dk);
    float dq[32];
    if (!is_first) start_dq(dq, item - 1);
    begin_products();
    UNROLL for (int step = 0; step < WALKED / 16; ++step) {
      product<DOWN>(own.dv, narrow_weights + 4 * step, dout.down_columns(step), true);
    }
    UNROLL for (int step = 0; step < WALKED / 16; ++step) {
      product<DOWN>(own.dk, narrow_dscores + 4 * step, q.down_columns(step), true);
    }
    end_products();

    Barrier& written = shared.exchange.claim(item);
    shared.dscores[item % 2].write(narrow_dscores, first_key);
    publish_writes();
    written.arrive_as_warp();
    if (!is_first) {
      wait_for_products<1>(dq);
      add_dq(dq, item - 1);
    }
    wait_for_products<0>(own.dk, own.dv, narrow_weights, narrow_dscores);
    shared.queries.release(item);
    dq_piece = dq_sums.piece(walk.batch, head, 2 * tile + consumer);
  };

  u32 items = walk.count * inputs.members;
  int head = walk.head * inputs.members, tile = walk.first_tile;
  shared.owned.wait_for_phase(0);
  advance(0, head, tile, true);
  ROLLED for (u32 item = 1; item < items; ++item) {
    if (++tile == walk.first_tile + walk.count) tile = walk.first_tile, ++head;
    advance(item, head, tile, false);
  }
  float dq[32];
  shared.exchange.wait(items - 1);
  start_dq(dq, items - 1);
  wait_for_products<0>(dq);
  add_dq(dq, items - 1);
}

inline void consume(Shared& shared, const Inputs& inputs, const Gradients& gradients, const BandTiles& tiles,
                    const Walk& walk, const Sizes& sizes, int consumer) {
  int kv_head = walk.head * inputs.members / sizes.group(), row = walk.start + 64 * consumer;
  KeyGradients own;
  if (walk.count > 0) walk_queries(own, shared, inputs, gradients.dq, Band(tiles, row), walk, sizes.keys, consumer);

  if (!gradients.dk_sums.base) {
    gradients.dk.store(own.dk, {inputs.scale, inputs.scale}, walk.batch, kv_head, row);
    gradients.dv.store(own.dv, {1, 1}, walk.batch, kv_head, row);
  } else if (walk.count > 0) {
    UNROLL for (int panel = 0; panel < WIDTH / 64; ++panel) {
      int index = row / 64 * (WIDTH / 64) + panel;
      Sums::add(gradients.dk_sums.piece(walk.batch, kv_head, index), own.dk + 32 * panel);
      Sums::add(gradients.dv_sums.piece(walk.batch, kv_head, index), own.dv + 32 * panel);
    }
  }
  Sums::finish_adding();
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
