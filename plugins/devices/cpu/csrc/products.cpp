// The float formats of packed weights.
#include "tiles.h"

namespace cairn {
namespace {

// Two bf16, which are multiplied as they are. Inputs are then packed as such pairs too.
struct Pair {
  std::uint32_t bits;
};

// An MXFP4 panel as bf16, which holds its values exactly.
const void* widen_panel(const std::uint8_t* codes, i64 depth) {
  static thread_local Scratch scratch;
  float* const wide = scratch.reserve(depth / 2 * kPanel);
  const std::uint8_t* scales = codes + depth / 2 * kPanel;
  for (i64 group = 0; group < depth / kDepth; ++group)
    for (int column = 0; column < kPanel; column += kLanes) {
      const Floats scale = (Floats)(widen(scales + group * kPanel + column) << 23);
      for (i64 pair = group * kDepth / 2; pair < (group + 1) * kDepth / 2; ++pair) {
        const Words both = widen(codes + pair * kPanel + column);
        const Words even = (Words)(from_fp4(both) * scale),
                    odd = (Words)(from_fp4(both >> 4) * scale);
        store(wide + pair * kPanel + column, (Floats)(even >> 16 | (odd & 0xffff0000)));
      }
    }
  return wide;
}

template <class W>
struct FloatFormat {
  using Element = W;
  struct Note {};
  static constexpr int kPerElement = std::is_same_v<W, Pair> ? 2 : 1;

  explicit FloatFormat(const Product& a)
      : fp4(a.weight_type == Type::kFp4),
        width(a.depth),
        depth(round_up(width, kDepth) / kPerElement),
        panel_bytes(fp4 ? round_up(width, kDepth) * kPanel * 17 / 32 : depth * kPanel * sizeof(W)) {
  }

  bool is_direct() const { return !fp4; }

  const W* elements(const void* panel) const {
    return (const W*)(fp4 ? widen_panel((const std::uint8_t*)panel, depth * kPerElement) : panel);
  }

  template <class T>
  Note pack_row(const T* x, float* to, i64 height) const {
    for (i64 k = 0; k < depth; k += kLanes) {
      const i64 left = std::max<i64>(0, width - k * kPerElement);
      Floats values = {};
      if constexpr (kPerElement == 1)
        values = load(x + k, left);
      else if (left >= 2 * kLanes)
        values = read<Floats>(x + 2 * k);
      else
        std::memcpy(&values, x + 2 * k, left * sizeof(Bf16));
      store(to + k * height, values);
    }
    return {};
  }

  static CAIRN_INLINE Floats weights_at(const W* panel, int k, int half) {
    if constexpr (std::is_same_v<W, Bf16>) {
      const Words pairs = read<Words>(panel + k / 2 * 2 * kPanel + half * 2 * kLanes);
      return (Floats)(k % 2 ? pairs & 0xffff0000 : pairs << 16);
    } else if constexpr (std::is_same_v<W, Pair>) {
      return read<Floats>(panel + k * kPanel + half * kLanes);
    } else {
      return load(panel + k * kPanel + half * kLanes);
    }
  }

  static CAIRN_INLINE Floats add_product(Floats input, Floats weights, Floats sum) {
#ifdef CAIRN_BF16_PAIRS
    if constexpr (std::is_same_v<W, Pair>) return fused_pairs(input, weights, sum);
#endif
    return fused(input, weights, sum);
  }

  void announce(i64) const {}

  auto finisher(i64, i64) const {
    return [](Floats sum, Note) { return sum; };
  }

  const bool fp4;
  const i64 width, depth, panel_bytes;
};

}  // namespace

void multiply_parts(const Product& a, const Part* parts, i64 count) {
  if (a.weight_type == Type::kInt8) return multiply_int8_parts(a, parts, count);
  const auto run = [&](auto element) {
    Multiplier(a, FloatFormat<decltype(element)>(a), parts, count).run();
  };
  const Type type = a.weight_type == Type::kFp4 ? Type::kBf16 : a.weight_type;
#ifdef CAIRN_BF16_PAIRS
  if (type == Type::kBf16 && a.x_type == Type::kBf16 && multiplies_bf16_pairs()) return run(Pair{});
#endif
  with_type(type, run);
}

}  // namespace cairn
