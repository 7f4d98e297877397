// Which tile a block owns, and which tiles it walks. `kernels/attention/bands.py` makes the tables.

#include "fragments.cuh"

constexpr int OWNED = 64 * CONSUMERS;  // tokens

struct Sizes {
  int batch, rows, keys, heads, kv_heads;

  int group() const { return heads / kv_heads; }
};

// Any [batch, tokens, heads, dim] tensor whose last dimension is dense.
template <class Element>
struct Strided {
  const Element* base;
  i64 batch_stride, token_stride, head_stride;

  const Element* row(int batch, int token, int head) const {
    return base + batch * batch_stride + token * token_stride + head * head_stride;
  }
};

// An owned tile of one head. It walks `count` tiles from `first_tile` on. The `full` ones from `first_full` on need
// no mask.
struct Walk {
  int batch, head, start;
  int first_tile, count, first_full, full;

  int partial() const { return count - full; }

  Walk part(int index, int parts) const {
    int share = divide_up(count, parts), skipped = min(index * share, count);
    return {batch, head, start, first_tile + skipped, min(share, count - skipped), first_full, full};
  }

  // The compiler keeps what it knows to be the same for a whole warp out of the threads' registers.
  Walk for_whole_warp() const {
    auto same = [](int x) { return __shfl_sync(~0u, x, 0); };
    return {same(batch), same(head), same(start), same(first_tile), same(count), same(first_full), same(full)};
  }

  int tile_with_partial_first(int step) const {
    if (step >= partial()) return first_full + step - partial();
    return first_tile + step + (first_tile + step >= first_full ? full : 0);
  }
};

struct BandTiles {
  const int *runs, *first, *stop;

  // Jobs go longest first, through a few heads at a time, so that the walked tiles stay in the L2 cache.
  Walk open(int job, int length, int batch, int heads, int heads_together) const {
    int tiles = divide_up(length, OWNED);
    int earlier = job / (tiles * heads_together) * heads_together;
    int together = min(batch * heads - earlier, heads_together);
    job -= earlier * tiles;
    int batch_head = earlier + job % together;

    const int* run = runs + job / together * 5;
    int first_tile = run[1] / WALKED, first_full = divide_up(run[2], WALKED);
    int count = max(divide_up(run[4], WALKED) - first_tile, 0), full = max(run[3] / WALKED - first_full, 0);
    return {batch_head / heads, batch_head % heads, run[0] * OWNED, first_tile, count, first_full, full};
  }
};

// The walked tokens that a thread's two owned tokens meet.
struct Band {
  int first[2], stop[2];

  Band(const BandTiles& tiles, int first_token) {
    UNROLL for (int side = 0; side < 2; ++side) {
      first[side] = tiles.first[first_token + own_row(side)] - first_column();
      stop[side] = tiles.stop[first_token + own_row(side)] - first_column();
    }
  }

  template <int COUNT>
  void mask(float (&x)[COUNT], int tile, float hidden) const {
    UNROLL for (int i = 0; i < COUNT; ++i) {
      int side = side_of(i), column = column_offset(i);
      if (column < first[side] - tile * WALKED || column >= stop[side] - tile * WALKED) x[i] = hidden;
    }
  }
};
