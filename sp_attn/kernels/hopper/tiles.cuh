// Tiles in shared memory: how they get there, and how the tensor cores read them.

#include "pipeline.cuh"

// The copy engine's description of a [batch, tokens, heads, dim] tensor. It reads zeros outside the tensor.
struct alignas(64) TensorMap {
  u64 opaque[16];
};

constexpr int LINE = 128;  // bytes
constexpr int STEP = 32;   // bytes of each row that one matrix instruction sums over

constexpr int divide_up(int x, int by) { return (x + by - 1) / by; }

// Where a matrix instruction finds an operand. The low word has its address, and above that the distance between
// panels, in units of 16 bytes. The high word says that lines come in swizzled groups of eight, 1,024 bytes apart.
struct Operand {
  u64 descriptor;

  Operand(u32 base, u32 offset) {
    if (HOISTS_OPERANDS) {
      descriptor = u64(0x40000040) << 32 | (base + offset);
    } else {  // volatile keeps it inside the loop, for a kernel with no registers to spare
      asm volatile("{ .reg .b32 low; add.u32 low, %1, %2; mov.b64 %0, {low, 0x40000040}; }"
                   : "=l"(descriptor) : "r"(base), "r"(offset));
    }
  }
};

// Its rows are cut into lines, and the lines at the same place in all rows form a panel. The 16-byte units of a line
// are swizzled by the row's index, so that a column is spread over all banks.
template <int ROWS, int ROW_BYTES>
struct alignas(1024) Tile {
  static constexpr int PANELS = divide_up(ROW_BYTES, LINE);
  static constexpr int PANEL_BYTES = ROWS * LINE;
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
  Operand along_rows(int step, int row = 0) const {
    return operand(row, step * STEP / LINE * PANEL_BYTES + step * STEP % LINE);
  }

  // For one that sums down the columns from `panel` on, 16 rows a step. Only 16-bit values can be read so.
  Operand down_columns(int step, int panel = 0) const { return operand(panel * ROWS, 16 * step * LINE); }

  // `words` are 64 rows in the order of an operand in registers.
  void write(const u32 (&words)[4 * STEPS], int first_row) {
    int row = first_row + 16 * warp() + lane() % 16;
    UNROLL for (int step = 0; step < STEPS; ++step) {
      int unit = 2 * step % 8 + lane() / 16;
      u32 address = shared_address(lines[step * STEP / LINE][row]) + 16 * (unit ^ lane() % 8);
      const u32* x = words + 4 * step;
      asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
                   ::"r"(address), "r"(x[0]), "r"(x[1]), "r"(x[2]), "r"(x[3]) : "memory");
    }
  }

 private:
  Operand operand(int first_line, int offset_bytes) const {
    return Operand(shared_address(this) / 16 + first_line * (LINE / 16), offset_bytes / 16 + (PANEL_BYTES / 16 << 16));
  }
};

// Contiguous bytes, of which the barrier is told.
inline void load_bytes(void* target, const void* source, int bytes, Barrier& barrier) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
               ::"r"(shared_address(target)), "l"(source), "r"(bytes), "r"(barrier.address()) : "memory");
}
