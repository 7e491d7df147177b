// The int8 format of packed weights, whose inputs are quantized as they are packed.
//
// VNNI wants one side unsigned, so the weights have 128 added, and each row's result has 128 times
// the sum of its inputs taken off. Up to 65,536 inputs, no sum leaves 32 bits.
#include <array>

#include "integers.h"
#include "tiles.h"

namespace cairn {
namespace {

template <int Half>
CAIRN_INLINE Floats mix_lanes(Floats x, i64 width) {
  if constexpr (Half < kLanes) {
    if (Half >= width) return x;
    Floats partner, sign;
#pragma GCC unroll 16
    for (int lane = 0; lane < kLanes; ++lane) {
      partner[lane] = x[lane ^ Half];
      sign[lane] = lane & Half ? -1 : 1;
    }
    return mix_lanes<2 * Half>(fused(x, sign, partner), width);
  }
  return x;
}

// The Hadamard transform of each `width` of kInt8Depth values, divided by `width`.
CAIRN_INLINE void mix(Floats* values, i64 width) {
  constexpr int kCount = kInt8Depth / kLanes;
  for (int at = 0; at < kCount; ++at) values[at] = mix_lanes<1>(values[at] * (1.0f / width), width);
#pragma GCC unroll 4
  for (int half = 1; half < kCount; half *= 2) {
    if (half * kLanes >= width) break;
#pragma GCC unroll 16
    for (int at = 0; at < kCount; ++at)
      if (!(at & half)) {
        const Floats low = values[at], high = values[at + half];
        values[at] = low + high;
        values[at + half] = low - high;
      }
  }
}

// A step takes `Run` inputs: four neighbours as bytes, or the even or odd two of them as int16.
template <int Run>
struct Int8Format {
  using Element = std::array<std::uint8_t, Run>;
  using Narrow = std::conditional_t<Run == 4, Bytes, Shorts>;
  struct Note {
    float scale;
    std::int32_t excess;
  };

  explicit Int8Format(const Product& a)
      : scaling(a.scaling),
        width(a.depth),
        depth(round_up(width, kInt8Depth) / Run),
        panel_bytes(depth * kPanel * Run) {}

  bool is_direct() const { return true; }
  const Element* elements(const void* panel) const { return (const Element*)panel; }

  template <class T>
  Note pack_row(const T* x, float* to, i64 height) const {
    static thread_local Scratch scratch;
    const i64 padded = depth * Run;
    float* const row = scratch.reserve(padded);
    Floats peak = splat(1e-30f), poison = {};
    for (i64 k = 0; k < padded; k += kInt8Depth) {
      Floats values[kInt8Depth / kLanes];
      for (i64 at = 0; at < kInt8Depth; at += kLanes)
        values[at / kLanes] = load(x + k + at, std::max<i64>(0, width - k - at));
      if (scaling.mixing > 1) mix(values, scaling.mixing);
      for (i64 at = 0; at < kInt8Depth; at += kLanes) {
        const Floats value = values[at / kLanes];
        peak = larger((Floats)((Words)value & 0x7fffffff), peak);
        poison = fused(value, Floats{}, poison);  // Or a NaN would become a plausible byte.
        store(row + k + at, value);
      }
    }

    const bool dynamic = scaling.input_scale == 0;
    const float scale = dynamic ? max_of(peak) / 127 : scaling.input_scale;
    const float offset = scaling.input_offset;
    Ints total = {};
    for (i64 k = 0; k < padded; k += kLanes) {
      const Floats low = larger(load(row + k) / scale + offset, splat(-128));
      // After this sum, the nearest integer sits in the low bits of the mantissa.
      const Ints codes = (Ints)((low < 127.0f ? low : splat(127)) + 0x1.8p23f) - 0x4b400000;
      Ints paired = codes;
      if constexpr (Run == 2) {
#pragma GCC unroll 16
        for (int lane = 0; lane < kLanes; ++lane)
          paired[lane] = codes[(lane & ~3) | (lane & 1) << 1 | (lane & 2) >> 1];
      }
      const Narrow narrow = __builtin_convertvector(paired, Narrow);
      const i64 word = k / Run;
      std::memcpy(to + word / kLanes * kLanes * height + word % kLanes, &narrow, sizeof narrow);
      total += codes;
    }
    std::int32_t sum = 0;
    for (int lane = 0; lane < kLanes; ++lane) sum += total[lane];
    return {(dynamic ? scale : 1) + sum_of(poison), 128 * sum};
  }

  static CAIRN_INLINE Floats weights_at(const Element* panel, int k, int half) {
    const Floats quads = read<Floats>((const float*)panel + k * Run / 4 * kPanel + half * kLanes);
#ifdef CAIRN_SHORT_PAIRS
    if constexpr (Run == 2) return every_other(quads, k % 2);
#endif
    return quads;
  }

  static CAIRN_INLINE Floats add_product(Floats input, Floats weights, Floats sum) {
#ifdef CAIRN_SHORT_PAIRS
    if constexpr (Run == 2) return add_pairs(sum, weights, input);
#endif
    return add_quads(sum, weights, input);
  }

  void announce(i64 column) const {
    __builtin_prefetch(scaling.scales + column);
    __builtin_prefetch(scaling.scales + column + kPanel - 1);
  }

  auto finisher(i64 column, i64 left) const {
    const Floats scales = load(scaling.scales + column, left);
    Ints bits = {};
    if (scaling.offsets) bits = (Ints)load((const float*)scaling.offsets + column, left);
    return [scales, offsets = __builtin_convertvector(bits, Floats)](Floats sum, Note note) {
      const Floats exact = __builtin_convertvector((Ints)sum - note.excess, Floats);
      return (exact + offsets) * scales * note.scale;
    };
  }

  const Scaling scaling;
  const i64 width, depth, panel_bytes;
};

struct Int8Embed {
  const i64* tokens;
  const std::uint8_t* weight;
  Scaling scaling;
  void* out;
  Type out_type;
  i64 count, vocabulary, width;
};

void int8_embed(const Int8Embed& a) {
  const i64 depth = round_up(a.width, kInt8Depth);
  parallel_rows(a.count, 16 * a.width, [&](i64 row) {
    const i64 token = std::clamp<i64>(a.tokens[row], 0, a.vocabulary - 1);
    const std::uint8_t* bytes = a.weight + token / kPanel * kPanel * depth + token % kPanel * 4;
    for (i64 k = 0; k < a.width; k += kInt8Depth) {
      Floats values[kInt8Depth / kLanes];
      for (i64 at = 0; at < kInt8Depth; ++at) {
        const int code = bytes[(k + at / 4 * 4) * kPanel + at % 4] - 128;
        values[at / kLanes][at % kLanes] = code * a.scaling.scales[token];
      }
      mix(values, a.scaling.mixing);
      with_type(a.out_type, [&](auto element) {
        auto* out = (decltype(element)*)a.out + row * a.width + k;
        for (i64 at = 0; at < std::min<i64>(kInt8Depth, a.width - k); at += kLanes)
          store(out + at, values[at / kLanes], a.width - k - at);
      });
    }
  });
}

}  // namespace

void multiply_int8_parts(const Product& a, const Part* parts, i64 count) {
#ifdef CAIRN_SHORT_PAIRS
  if (!multiplies_byte_quads()) return Multiplier(a, Int8Format<2>(a), parts, count).run();
#endif
  Multiplier(a, Int8Format<4>(a), parts, count).run();
}

CAIRN_KERNEL(int8_embed, Int8Embed)

}  // namespace cairn
