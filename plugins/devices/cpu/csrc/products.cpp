// The float formats of packed weights.
#include "squares.h"

namespace cairn {
namespace {

// Two bf16, which are multiplied as they are. Inputs are then packed as such pairs too.
struct Pair {
  std::uint32_t bits;
};

template <class W>
struct FloatFormat : AsStored {
  using Element = W;
  struct Note {};
  static constexpr int kPerElement = std::is_same_v<W, Pair> ? 2 : 1;

  explicit FloatFormat(const Product& a)
      : width(a.depth),
        depth(round_up(width, kDepth) / kPerElement),
        turns(depth / kLanes),
        panel_bytes(depth * kPanel * sizeof(W)) {}

  template <int Rows, int Panels>
  void multiply(const float* x, const char* w, i64 stride, Ahead ahead, float* sums) const {
    multiply_whole<Rows, Panels, FloatFormat>(x, (const W*)w, stride, depth, ahead, sums);
  }

  template <class T>
  Note pack_row(const T* x, Place place) const {
    for (i64 k = 0; k < depth; k += kLanes) {
      const i64 left = std::max<i64>(0, width - k * kPerElement);
      Floats values = {};
      if constexpr (kPerElement == 1)
        values = load(x + k, left);
      else if (left >= 2 * kLanes)
        values = read<Floats>(x + 2 * k);
      else
        std::memcpy(&values, x + 2 * k, left * sizeof(Bf16));
      store(place.at<kLanes>(k), values);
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

  static CAIRN_INLINE Floats add_product(Spread input, Floats weights, Floats sum) {
#ifdef CAIRN_BF16_PAIRS
    if constexpr (std::is_same_v<W, Pair>) return fused_pairs(input, weights, sum);
#endif
    return fused(input, weights, sum);
  }

  void announce(i64) const {}

  auto finisher(i64, i64) const {
    return [](Floats sum, Note) { return sum; };
  }

  const i64 width, depth, turns, panel_bytes;
};

#ifdef CAIRN_SQUARES

// For bf16 weights and inputs.
struct SquareFormat : FloatFormat<Pair> {
  using FloatFormat::FloatFormat;

  template <int Rows, int Panels>
  void multiply(const float* x, const char* w, i64 stride, Ahead ahead, float* sums) const {
    multiply_squares<Rows, Panels, Bf16Squares>(x, w, stride, depth, ahead, sums);
  }

  template <class T>
  Note pack_row(const T* x, Place place) const {
    const i64 whole = width / 4 * 4;
    for (i64 k = 0; k < whole; k += 4) std::memcpy(place.at<2>(k / 2), x + k, 8);
    for (i64 k = whole; k < 2 * depth; k += 4) std::memset(place.at<2>(k / 2), 0, 8);
    if (whole < width) std::memcpy(place.at<2>(whole / 2), x + whole, 2 * (width - whole));
    return {};
  }
};

#endif

}  // namespace

std::vector<Part> counted_parts(const Product& a, const i64* counts, i64 matrices, i64 rows) {
  std::vector<Part> parts;
  for (i64 matrix = 0, row = 0; matrix < matrices; ++matrix) {
    const i64 count = std::clamp<i64>(counts[matrix], 0, rows - row);
    if (count) parts.push_back({matrix, count, row * a.x_stride, row * a.out_stride});
    row += count;
  }
  return parts;
}

void multiply_parts(const Product& a, const Part* parts, i64 count) {
  if (a.weight_type == Type::kInt8) return multiply_int8_parts(a, parts, count);
  const auto run = [&](auto element) {
    Multiplier(a, FloatFormat<decltype(element)>(a), parts, count).run();
  };
  const Type type = a.weight_type;
#ifdef CAIRN_BF16_PAIRS
  if (type == Type::kBf16 && a.x_type == Type::kBf16 && multiplies_bf16_pairs()) return run(Pair{});
#elif defined(CAIRN_SQUARES)
  if (type == Type::kBf16 && a.x_type == Type::kBf16)
    return Multiplier(a, SquareFormat(a), parts, count).run();
#endif
  with_type(type, run);
}

}  // namespace cairn
