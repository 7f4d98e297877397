// The forward kernel. A block stays on its SM and takes one query tile after another, so that the next tile's
// copies run during this one's last products. What a consumer does with a tile depends on the number of bits.

#include "walk.cuh"

constexpr float FLOOR = -1e38f;  // a finite one spares rows that have seen no key yet the NaN of inf - inf
constexpr float LN_2 = 0.69314718056f;
constexpr int HEADS_TOGETHER = 4;

// A consumer's sums for its rows, relative to `level`, a logit in base 2. A quad's totals are added up at the end.
struct Softmax {
  float weighted[VALUE_WIDTH / 2] = {};
  float level[2] = {FLOOR, FLOOR};
  float total[2] = {};

  // Moves a row to a new level. Returns the factor that its `weighted` still needs.
  float move_to(int side, float new_level) {
    float decay = quick_exp2(level[side] - new_level);
    level[side] = new_level;
    total[side] *= decay;
    return decay;
  }

  // Turns scores into weights, and adds those to the totals.
  void weigh(float (&x)[WALKED / 2], const float (&gains)[2]) {
    UNROLL for (int i = 0; i < WALKED / 2; ++i) {
      x[i] = quick_exp2(fmaf(x[i], gains[side_of(i)], -level[side_of(i)]));
      total[side_of(i)] += x[i];
    }
  }
};

struct Channels {
  Channel<1> jobs;  // a `Walk`, and its queries
  Channel<STAGES> keys, values;

  void release_job() { jobs.release(0); }  // with one slot, the count does not matter
};

// Each defines `Inputs`, `Buffers` with its `load` functions, and `fold`.
#if ELEMENT_BYTES == 1
#include "fold_8_bit.cuh"
#else
#include "fold_16_bit.cuh"
#endif

struct Shared {
  Buffers buffers;
  Channels channels;
  Walk walk;  // its `count` is -1 when no job is left
};

inline void produce(Shared& shared, const Inputs& inputs, const BandTiles& tiles, const Sizes& sizes, int* jobs_taken) {
  auto& [buffers, channels, posted] = shared;
  int jobs = divide_up(sizes.rows, OWNED) * sizes.batch * sizes.heads;
  u32 started = 0, item = 0;
  for (int job = blockIdx.x; job < jobs; job = gridDim.x + atomicAdd(jobs_taken, 1)) {
    Walk walk = tiles.open(job, sizes.rows, sizes.batch, sizes.heads, HEADS_TOGETHER);
    int kv_head = walk.head / sizes.group();
    // Keys run one tile ahead of values, as the consumers need them.
    for (int step = 0; step <= walk.count; ++step) {
      if (step < walk.count) {
        int tile = walk.tile_with_partial_first(step);
        buffers.load_keys(inputs, item + step, channels.keys.claim(item + step), walk.batch, kv_head, tile);
      }
      if (step == 0) {
        Barrier& barrier = channels.jobs.claim(started++);
        posted = walk;
        buffers.load_queries(inputs, barrier, walk);
      } else {
        int tile = walk.tile_with_partial_first(step - 1);
        buffers.load_values(inputs, item + step - 1, channels.values.claim(item + step - 1), walk.batch, kv_head, tile);
      }
    }
    item += walk.count;
  }
  Barrier& barrier = channels.jobs.claim(started);
  posted.count = -1;
  barrier.arrive_expecting(0);
}

inline void store_results(const Softmax& softmax, const Output& out, float* lse, const Walk& walk, int first_row) {
  float factors[2];
  UNROLL for (int side = 0; side < 2; ++side) {
    float total = quad_sum(softmax.total[side]);
    factors[side] = total == 0 ? 0 : 1 / total;
    int row = first_row + own_row(side);
    if (row < out.tokens && first_column() == 0) {
      lse[(i64(walk.batch) * out.heads + walk.head) * out.tokens + row] = (softmax.level[side] + log2f(total)) * LN_2;
    }
  }
  out.store(softmax.weighted, factors, walk.batch, walk.head, first_row);
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) hopper_forward(
    const __grid_constant__ Inputs inputs, Output out, float* lse, BandTiles tiles, Sizes sizes, int* jobs_taken) {
  Shared& shared = shared_memory<Shared>();
  Channels& channels = shared.channels;
  if (threadIdx.x == 0) {
    channels.jobs.init();
    channels.keys.init();
    channels.values.init();
    publish_writes();
  }
  __syncthreads();

  int consumer = consumer_index();
  if (consumer < 0) {
    become_producer();
    if (threadIdx.x == 0) produce(shared, inputs, tiles, sizes, jobs_taken);
  } else {
    become_consumer();
    Turns turns(consumer);
    for (u32 job = 0, item = 0;; ++job) {
      channels.jobs.wait(job);
      Walk walk = shared.walk.for_whole_warp();
      if (walk.count < 0) break;
      int first_row = walk.start + 64 * consumer;
      Softmax softmax;
      if (walk.count > 0) fold(softmax, inputs, shared.buffers, channels, turns, walk, Band(tiles, first_row), item);
      else channels.release_job();
      store_results(softmax, out, lse, walk, first_row);
      item += walk.count;
    }
  }
}
