// Matrix products with packed weights, and embedding from the same weights.
//
// A weight is stored as panels of 2 * kLanes output columns, [panel][k][column], with k padded to
// kLanes and the columns to kGroup. In bf16, columns j and j + kLanes share a 32-bit word, so a
// shift and a mask widen them.
//
// Every output is summed in fp32 in order of k, whatever the number of rows or threads. A row's
// result therefore does not depend on the batch that it is in.
#include "runtime.h"

namespace cairn {
namespace {

constexpr int kPanel = 2 * kLanes;
// Columns are padded to this many. It is GROUP in linear.py.
constexpr int kGroup = 64;
// The rows that pass over a panel while it is in cache should themselves stay in L2.
constexpr i64 kRowBlockBytes = 256 << 10;

template <class W>
CAIRN_INLINE void load_panel_row(const W* from, Floats& low, Floats& high) {
  if constexpr (std::is_same_v<W, Bf16>) {
    const Words pairs = read<Words>(from);
    low = (Floats)(pairs << 16);
    high = (Floats)(pairs & 0xffff0000);
  } else {
    low = load(from);
    high = load(from + kLanes);
  }
}

// Weights that will be needed soon: `lines` cache lines are asked for at each step of kLanes in k.
struct Ahead {
  const char* next;
  i64 lines;
};

// sums[Panels][Rows][kPanel] = x * w, for panels that are `stride` apart.
// x is [k / kLanes][Rows][kLanes].
template <int Rows, int Panels, class W>
__attribute__((noinline)) void multiply(const float* x, const W* w, i64 stride, i64 depth,
                                        Ahead ahead, float* sums) {
  Floats sum[Panels][Rows][2] = {};
  for (const W* end = w + depth * kPanel; w < end; w += kLanes * kPanel, x += Rows * kLanes) {
    for (i64 line = 0; line < ahead.lines; ++line, ahead.next += 64)
      __builtin_prefetch(ahead.next, 0, 2);
#pragma GCC unroll 16
    for (int k = 0; k < kLanes; ++k) {
#pragma GCC unroll 4
      for (int panel = 0; panel < Panels; ++panel) {
        Floats low, high;
        load_panel_row(w + panel * stride + k * kPanel, low, high);
#pragma GCC unroll 12
        for (int row = 0; row < Rows; ++row) {
          const Floats input = splat(x[row * kLanes + k]);
          sum[panel][row][0] = fused(input, low, sum[panel][row][0]);
          sum[panel][row][1] = fused(input, high, sum[panel][row][1]);
        }
      }
    }
  }
#pragma GCC unroll 24
  for (int part = 0; part < Panels * Rows * 2; ++part)
    store(sums + part * kLanes, sum[part / 2 / Rows][part / 2 % Rows][part % 2]);
}

struct Linear {
  const void* x;
  Type x_type;
  i64 x_stride;
  const void* weight;
  Type weight_type;
  const void* bias;  // Null, or of x's type.
  void* out;
  Type out_type;
  i64 rows, columns, depth;
};

// Rows are cut into tiles of nearly equal height, so that no tile is left with one or two.
struct Tiles {
  i64 rows, count;
  explicit Tiles(i64 rows) : rows(rows), count(divide_up(rows, kTileRows)) {}
  i64 start(i64 tile) const { return rows * tile / count; }
  i64 height(i64 tile) const { return start(tile + 1) - start(tile); }
};

void pack_tile(const Linear& a, i64 first, i64 height, float* packed) {
  with_type(a.x_type, [&](auto element) {
    for (i64 row = 0; row < height; ++row) {
      const auto* x = (const decltype(element)*)a.x + (first + row) * a.x_stride;
      for (i64 k = 0; k < a.depth; k += kLanes)
        store(packed + k * height + row * kLanes, load(x + k, a.depth - k));
    }
  });
}

void store_tile(const Linear& a, const float* sums, i64 first, i64 height, i64 column) {
  for (i64 at = column; at < std::min(a.columns, column + kPanel); at += kLanes) {
    const i64 left = a.columns - at;
    Floats bias = {};
    if (a.bias)
      with_type(a.x_type, [&](auto e) { bias = load((const decltype(e)*)a.bias + at, left); });
    with_type(a.out_type, [&](auto element) {
      auto* out = (decltype(element)*)a.out + first * a.columns + at;
      for (i64 row = 0; row < height; ++row)
        store(out + row * a.columns, load(sums + row * kPanel + at - column) + bias, left);
    });
  }
}

// For one or two rows, which only wait for memory. A task reads several distant panels at once,
// and the next task goes on where each ended: the hardware prefetches such streams best.
template <int Rows, class W>
void multiply_few(const Linear& a, const float* packed) {
  constexpr int kStreams = std::min(kGroup / kPanel, kTileRows / Rows > 3 ? 4 : 2);
  const i64 depth = round_up(a.depth, kLanes), panel_size = depth * kPanel;
  const i64 tasks = round_up(a.columns, kGroup) / kPanel / kStreams;
  parallel_for(tasks, [&](i64 task) {
    alignas(64) float sums[kStreams][Rows * kPanel];
    multiply<Rows, kStreams>(packed, (const W*)a.weight + task * panel_size, tasks * panel_size,
                             depth, Ahead{}, sums[0]);
    for (int stream = 0; stream < kStreams; ++stream)
      store_tile(a, sums[stream], 0, Rows, (task + stream * tasks) * kPanel);
  });
}

// For more rows. A task passes a block of them over one panel, and meanwhile fetches the next.
template <class W>
void multiply_many(const Linear& a, const float* packed, const Tiles& tiles) {
  const i64 depth = round_up(a.depth, kLanes), steps = depth / kLanes;
  const i64 tiles_per_block = std::max<i64>(8, kRowBlockBytes / (4 * kTileRows * depth));
  const i64 blocks = divide_up(tiles.count, tiles_per_block), panels = divide_up(a.columns, kPanel);
  parallel_for(blocks * panels, [&](i64 task) {
    const i64 block = task / panels, panel = task % panels;
    const i64 last_tile = tiles.count * (block + 1) / blocks;
    const W* weights = (const W*)a.weight + panel * depth * kPanel;
    const char* next = (const char*)(weights + depth * kPanel);
    i64 lines_left = depth * kPanel * sizeof(W) / 64;
    for (i64 tile = tiles.count * block / blocks; tile < last_tile; ++tile) {
      const i64 first = tiles.start(tile), height = tiles.height(tile);
      const Ahead ahead{next, divide_up(std::max<i64>(0, lines_left), (last_tile - tile) * steps)};
      next += ahead.lines * steps * 64;
      lines_left -= ahead.lines * steps;
      alignas(64) float sums[kTileRows * kPanel];
      with_count<kTileRows>(height, [&](auto rows) {
        multiply<rows, 1>(packed + first * depth, weights, 0, depth, ahead, sums);
      });
      store_tile(a, sums, first, height, panel * kPanel);
    }
  });
}

void linear(const Linear& a) {
  if (a.rows == 0) return;
  static thread_local Scratch scratch;
  const i64 depth = round_up(a.depth, kLanes);
  float* const packed = scratch.reserve(a.rows * depth);
  const Tiles tiles(a.rows);
  parallel_rows(tiles.count, kTileRows * depth, [&](i64 tile) {
    pack_tile(a, tiles.start(tile), tiles.height(tile), packed + tiles.start(tile) * depth);
  });
  with_type(a.weight_type, [&](auto element) {
    using W = decltype(element);
    if (a.rows == 1) multiply_few<1, W>(a, packed);
    else if (a.rows == 2) multiply_few<2, W>(a, packed);
    else multiply_many<W>(a, packed, tiles);
  });
}

struct Embed {
  const i64* tokens;
  const void* weight;
  Type weight_type;
  void* out;
  Type out_type;
  i64 count, vocabulary, width;
};

void embed(const Embed& a) {
  const i64 depth = round_up(a.width, kLanes);
  with_type(a.weight_type, [&](auto stored) {
    using W = decltype(stored);
    parallel_rows(a.count, 16 * a.width, [&](i64 row) {
      // Never read outside the table. A request with such a token is refused before this.
      const i64 token = std::clamp<i64>(a.tokens[row], 0, a.vocabulary - 1), j = token % kPanel;
      const i64 column = std::is_same_v<W, Bf16> ? j % kLanes * 2 + j / kLanes : j;
      const W* values = (const W*)a.weight + token / kPanel * kPanel * depth + column;
      for (i64 k = 0; k < a.width; k += kLanes) {
        W gathered[kLanes];
        for (int lane = 0; lane < kLanes; ++lane) gathered[lane] = values[(k + lane) * kPanel];
        with_type(a.out_type, [&](auto element) {
          store((decltype(element)*)a.out + row * a.width + k, load(gathered), a.width - k);
        });
      }
    });
  });
}

}  // namespace

CAIRN_KERNEL(linear, Linear)
CAIRN_KERNEL(embed, Embed)

}  // namespace cairn
