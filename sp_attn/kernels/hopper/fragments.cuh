// Matrices of 64 rows in a warpgroup's registers.
//
// A warp has 16 rows. A thread has two of them, eight apart, and two neighbouring columns of every eight. The four
// threads that share those rows are a quad.

#include "tiles.cuh"
#include "products.cuh"  // written by products.py

// Of a thread's element `i`: which of its two rows, and the column.
constexpr int side_of(int i) { return i / 2 % 2; }
constexpr int column_offset(int i) { return i / 4 * 8 + i % 2; }
inline int own_row(int side) { return 16 * warp() + lane() / 4 + 8 * side; }
inline int first_column() { return lane() % 4 * 2; }

// Matrix instructions run in the background, in batches. Their registers must not be touched until they are waited for.
inline void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
inline void end_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Keeps the compiler from moving a use of these registers across this point.
template <int COUNT>
inline void pin(float (&x)[COUNT]) {
  UNROLL for (int i = 0; i < COUNT; ++i) asm volatile("" : "+f"(x[i])::"memory");
}

template <int COUNT>
inline void pin(u32 (&x)[COUNT]) {
  UNROLL for (int i = 0; i < COUNT; ++i) asm volatile("" : "+r"(x[i])::"memory");
}

// Waits for all batches but the `RUNNING` latest.
template <int RUNNING, class... Results>
inline void wait_for_products(Results&... results) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(RUNNING) : "memory");
  (pin(results), ...);
}

inline float quick_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

inline float infinity() { return __int_as_float(0x7F800000); }

// The largest value in each of a thread's two rows.
template <int COUNT>
inline void find_tops(const float (&x)[COUNT], float (&top)[2]) {
  top[0] = x[0], top[1] = x[2];
  UNROLL for (int i = 0; i < COUNT; ++i) top[side_of(i)] = fmaxf(top[side_of(i)], x[i]);
  UNROLL for (int side = 0; side < 2; ++side) {
    top[side] = fmaxf(top[side], __shfl_xor_sync(~0u, top[side], 1));
    top[side] = fmaxf(top[side], __shfl_xor_sync(~0u, top[side], 2));
  }
}

// From a row in shared memory, the value at the column of a thread's element `i`.
inline float at_column(const float* row, int i) {
  float2 pair = *reinterpret_cast<const float2*>(row + first_column() + column_offset(i) / 2 * 2);
  return i % 2 ? pair.y : pair.x;
}

inline float quad_sum(float x) {
  x += __shfl_xor_sync(~0u, x, 1);
  return x + __shfl_xor_sync(~0u, x, 2);
}

// Two values in the call's 16-bit type.
inline u32 narrowed(float low, float high) {
  u32 word;
  if (IS_FP16) asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  else asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  return word;
}

inline float widened(u16 value) {
  float result = __uint_as_float(u32(value) << 16);
  if (IS_FP16) asm("cvt.f32.f16 %0, %1;" : "=f"(result) : "h"(value));
  return result;
}

// One product's result is already in the order of the next one's left operand.
template <int COUNT>
inline void narrow(const float (&x)[COUNT], u32 (&words)[COUNT / 2]) {
  UNROLL for (int i = 0; i < COUNT / 2; ++i) words[i] = narrowed(x[2 * i], x[2 * i + 1]);
}

// Afterwards word `j` of the quad's thread `i` is what word `i` of thread `j` was.
inline void transpose_in_quad(u32 (&words)[4]) {
  UNROLL for (int bit = 1; bit <= 2; ++bit) {
    bool is_upper = lane() & bit;
    UNROLL for (int i = 0; i < 4; ++i) {
      if (i & bit) continue;
      u32 received = __shfl_xor_sync(~0u, is_upper ? words[i] : words[i + bit], bit);
      words[i] = is_upper ? received : words[i];
      words[i + bit] = is_upper ? words[i + bit] : received;
    }
  }
}

// A dense [batch, tokens, heads, dim] result.
struct Output {
  u16* base;
  int tokens, heads, dim;

  // Each of a thread's two rows has a factor. Threads trade values so that each writes 16 bytes at a time.
  template <int COUNT>
  void store(const float (&x)[COUNT], const float (&factors)[2], int batch, int head, int row, int column = 0) const {
    UNROLL for (int side = 0; side < 2; ++side) {
      int token = row + own_row(side);
      u16* line = base + ((i64(batch) * tokens + token) * heads + head) * dim;
      UNROLL for (int part = 0; part < COUNT / 16; ++part) {
        u32 words[4];
        UNROLL for (int j = 0; j < 4; ++j) {
          int i = 16 * part + 4 * j + 2 * side;
          words[j] = narrowed(x[i] * factors[side], x[i + 1] * factors[side]);
        }
        transpose_in_quad(words);
        int at = column + 32 * part + lane() % 4 * 8;
        if (token < tokens && at < dim) *reinterpret_cast<uint4*>(line + at) = {words[0], words[1], words[2], words[3]};
      }
    }
  }
};
