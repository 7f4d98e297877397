// What the backward keeps in fp32 in global memory, and the small kernels that run before and after it.
//
// Gradients that many blocks add to lie in pieces of 64 x 64, in the order of a consumer's registers.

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

  float* piece(int batch, int head, int index) const {
    return base + ((i64(batch) * heads + head) * pieces + index) * PIECE;
  }

  // Of a thread's four elements from `4 * i` on.
  static int offset(int i) { return warp() * (PIECE / 4) + i * 128 + lane() * 4; }

  static void add(float* piece, const float* x) {
    UNROLL for (int i = 0; i < 8; ++i, x += 4) {
      asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};"
                   ::"l"(piece + offset(i)), "f"(x[0]), "f"(x[1]), "f"(x[2]), "f"(x[3]) : "memory");
    }
  }

  // Likewise, but each warp leaves its quarter of `staged` to the copy engine, and does not wait.
  static void start_adding(float* piece, const float (&x)[32], float* staged) {
    asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
    __syncwarp();
    UNROLL for (int i = 0; i < 8; ++i) {
      *reinterpret_cast<float4*>(staged + offset(i)) = {x[4 * i], x[4 * i + 1], x[4 * i + 2], x[4 * i + 3]};
    }
    publish_writes();
    __syncwarp();
    if (lane() == 0) {
      constexpr int bytes = PIECE / 4 * sizeof(float);
      asm volatile("cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;"
                   " cp.async.bulk.commit_group;"
                   ::"l"(piece + offset(0)), "r"(shared_address(staged + offset(0))), "n"(bytes) : "memory");
    }
  }

  static void finish_adding() { asm volatile("cp.async.bulk.wait_group 0;" ::: "memory"); }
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
