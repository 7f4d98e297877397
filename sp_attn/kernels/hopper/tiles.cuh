// Tiles in shared memory: how they get there, and how the tensor cores read them.

#include "pipeline.cuh"

// The copy engine's description of a [batch, tokens, heads, dim] tensor. It reads zeros outside the tensor.
struct alignas(64) TensorMap {
  u64 opaque[16];
};

constexpr int LINE = 128;  // bytes
constexpr int STEP = 32;   // bytes of each row that one matrix instruction sums over

constexpr int divide_up(int x, int by) { return (x + by - 1) / by; }

// Where a matrix instruction finds an operand.
struct Operand {
  u64 words;

  // The high word says that lines come in swizzled groups of eight, 1,024 bytes apart. Volatile, since the compiler
  // would otherwise take every descriptor out of the loop, and run out of registers.
  static Operand at(u32 tile, u32 offset) {
    if (DESC == 1) return {u64(0x40000040) << 32 | (tile + offset)};
    if (DESC == 3) return {(u64(0x40000040) << 32 | (tile & 0x3FFF)) + offset};
    u64 words;
    asm volatile("{ .reg .b32 low; add.u32 low, %1, %2; mov.b64 %0, {low, 0x40000040}; }"
                 : "=l"(words) : "r"(tile), "r"(offset));
    return {words};
  }
  u64 descriptor() const { return words; }
};

// Its rows are cut into lines, and the lines at the same place in all rows form a panel. The 16-byte units of a line
// are swizzled by the row's index, so that a column is spread over all banks.
template <int ROWS, int ROW_BYTES>
struct alignas(1024) Tile {
  static constexpr int PANELS = divide_up(ROW_BYTES, LINE);
  static constexpr int STEPS = divide_up(ROW_BYTES, STEP);
  u8 lines[PANELS][ROWS][LINE];

  void load(const TensorMap& map, Barrier& barrier, int batch, int head, int row, int column = 0) {
    UNROLL for (int panel = 0; panel < PANELS; ++panel) {
      asm volatile(
          "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
          " [%0], [%1, {%2, %3, %4, %5}], [%6];"
          ::"r"(shared_address(lines[panel])), "l"(&map), "r"(column + panel * LINE / ELEMENT_BYTES), "r"(row),
          "r"(head), "r"(batch), "r"(barrier.address()) : "memory");
    }
  }

  // For a product that sums along the rows from `row` on.
  Operand along_rows(int step, int row = 0) const { return at(row, step * STEP / LINE, 0, step * STEP % LINE); }

  // For one that sums down the columns from `panel` on, 16 rows a step. Only 16-bit values can be read so.
  Operand down_columns(int step, int panel = 0) const { return at(panel * ROWS, 0, 16 * step, 0); }

  // This lane's address for moving the warp's 16 rows of one step to or from registers.
  u32 matrix_address(int step, int first_row) const {
    int row = first_row + 16 * warp() + lane() % 16;
    int unit = 2 * step % 8 + lane() / 16;
    return shared_address(lines[step * STEP / LINE][row]) + 16 * (unit ^ lane() % 8);
  }

  // `words` are 64 rows in the order of an operand in registers.
  void write(const u32 (&words)[4 * STEPS], int first_row) {
    UNROLL for (int step = 0; step < STEPS; ++step) {
      const u32* x = words + 4 * step;
      asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
                   ::"r"(matrix_address(step, first_row)), "r"(x[0]), "r"(x[1]), "r"(x[2]), "r"(x[3]) : "memory");
    }
  }

  void read(u32 (&words)[4 * STEPS], int first_row) const {
    UNROLL for (int step = 0; step < STEPS; ++step) {
      u32* x = words + 4 * step;
      asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                   : "=r"(x[0]), "=r"(x[1]), "=r"(x[2]), "=r"(x[3]) : "r"(matrix_address(step, first_row)) : "memory");
    }
  }

 private:
  // In units of 16 bytes: the address, and above it the distance between panels.
  Operand at(int first_row, int panel, int row, int byte) const {
    constexpr u32 panel_units = ROWS * LINE / 16;
    return Operand::at(shared_address(this) / 16 + first_row * (LINE / 16), panel * panel_units + row * (LINE / 16) + byte / 16 + (panel_units << 16));
  }
};

// Contiguous bytes, of which the barrier is told.
inline void load_bytes(void* target, const void* source, int bytes, Barrier& barrier) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
               ::"r"(shared_address(target)), "l"(source), "r"(bytes), "r"(barrier.address()) : "memory");
}
