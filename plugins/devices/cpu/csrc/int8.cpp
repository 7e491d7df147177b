// The int8 format of packed weights, whose inputs are quantized as they are packed.
//
// VNNI wants one side unsigned, so the weights have 128 added, and each row's result has 128 times
// the sum of its inputs taken off. Up to 65,536 inputs, no sum leaves 32 bits.
#include <array>

#include "integers.h"
#include "rounding.h"
#include "squares.h"

namespace cairn {
namespace {

// Arm's dot product wants both sides signed, so it takes the 128 off again.
#if defined(CAIRN_SQUARES)
constexpr int kExcess = 128, kWordsTogether = 2;
#elif defined(CAIRN_NEON)
constexpr int kExcess = 0, kWordsTogether = kLanes;
#else
constexpr int kExcess = 128, kWordsTogether = kLanes;
#endif

// A step takes `Run` inputs: four neighbours as bytes, or the even or odd two of them as int16.
template <int Run>
struct Int8Format : AsStored {
  using Element = std::array<std::uint8_t, Run>;
  struct Note {
    float scale;
    std::int32_t excess;
  };

  explicit Int8Format(const Product& a)
      : scaling(a.scaling),
        width(a.depth),
        depth(round_up(width, kInt8Depth) / Run),
        turns(depth / kLanes),
        panel_bytes(depth * kPanel * Run) {}

  template <int Rows, int Panels>
  void multiply(const float* x, const char* w, i64 stride, Ahead ahead, float* sums) const {
#ifdef CAIRN_SQUARES
    multiply_squares<Rows, Panels, ByteSquares>(x, w, stride, depth, ahead, sums);
#else
    multiply_whole<Rows, Panels, Int8Format>(x, (const Element*)w, stride, depth, ahead, sums);
#endif
  }

  template <class T>
  Note pack_row(const T* x, Place place) const {
    const MixedRow row = mixed_row(x, width, scaling.mixing);
    const bool dynamic = scaling.input_scale == 0;
    const float scale = dynamic ? row.scale : scaling.input_scale;
    const float offset = scaling.input_offset;
    Ints total = {};
    for (i64 k = 0; k < depth * Run; k += kLanes) {
      const Ints codes = nearest_bytes(load(row.values + k) / scale + offset);
      float* const to = place.at<kWordsTogether>(k / Run);
      if constexpr (Run == 2) {
        Ints paired;
#pragma GCC unroll 16
        for (int lane = 0; lane < kLanes; ++lane)
          paired[lane] = codes[(lane & ~3) | (lane & 1) << 1 | (lane & 2) >> 1];
        const Shorts narrow = __builtin_convertvector(paired, Shorts);
        std::memcpy(to, &narrow, sizeof narrow);
      } else {
        store_bytes(to, codes);
      }
      total += codes;
    }
    std::int32_t sum = 0;
    for (int lane = 0; lane < kLanes; ++lane) sum += total[lane];
    return {(dynamic ? scale : 1) + row.poison, kExcess * sum};
  }

  static CAIRN_INLINE Floats weights_at(const Element* panel, int k, int half) {
    const Floats quads = read<Floats>((const float*)panel + k * Run / 4 * kPanel + half * kLanes);
#ifdef CAIRN_SHORT_PAIRS
    if constexpr (Run == 2) return every_other(quads, k % 2);
#endif
    return kExcess ? quads : (Floats)((Words)quads ^ 0x80808080);
  }

  static CAIRN_INLINE Floats add_product(Spread input, Floats weights, Floats sum) {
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
  const i64 width, depth, turns, panel_bytes;
};

#ifdef CAIRN_SHORT_PAIRS

// Winograd's inner product, which trades half the multiplications for additions:
//   x0 w0 + x1 w1 = (x0 + w1) (x1 + w0) - x0 x1 - w0 w1.
// Fewer of a core's units multiply than add, so this is faster, and in integers it is exact.
// A tile ends with each row's sum of x0 x1, and an unpacked panel with each column's of w0 w1.
struct WinogradFormat : Int8Format<2> {
  static constexpr int kRows = kTileRows * 2 / 3;

  using Int8Format::Int8Format;

  template <class T>
  Note pack_row(const T* x, Place place) const {
    const Note note = Int8Format::pack_row(x, place);
    Floats both_ways = {};
    for (i64 k = 0; k < words; k += kLanes) {
      const Floats own = load(place.at<kLanes>(k));
      both_ways = add_pairs(both_ways, own, neighbours(own));
    }
    std::uint32_t sum = 0;
    for (int lane = 0; lane < kLanes; lane += 2) sum += ((Words)both_ways)[lane];
    std::memcpy(place.at<1>(words), &sum, 4);
    return note;
  }

  const char* unpacked(const char* panel) const {
    static thread_local Scratch scratch;
    float* const out = scratch.reserve((words + 1) * kPanel);
    Floats sum[2] = {};
    for (i64 k = 0, end = words; k < end; k += 2)
#pragma GCC unroll 2
      for (int half = 0; half < 2; ++half) {
        const Element* const quads = (const Element*)panel + k * kPanel;
        const Floats even = weights_at(quads, 0, half), odd = weights_at(quads, 1, half);
        store(out + k * kPanel + half * kLanes, even);
        store(out + (k + 1) * kPanel + half * kLanes, odd);
        sum[half] = add_pairs(sum[half], even, odd);
      }
    store(out + words * kPanel, sum[0]);
    store(out + words * kPanel + kLanes, sum[1]);
    return (const char*)out;
  }

  template <int Rows, int Panels>
  void multiply(const float* x, const char* w, i64 stride, Ahead ahead, float* sums) const {
    if constexpr (Panels > 1)
      Int8Format::multiply<Rows, Panels>(x, w, stride, ahead, sums);
    else
      multiply_unpacked<Rows>(x, (const float*)w, ahead, sums);
  }

  const i64 words = Int8Format::depth, depth = words + 16;

 private:
  template <int Rows>
  __attribute__((noinline)) void multiply_unpacked(const float* x, const float* w, Ahead ahead,
                                                   float* sums) const {
    Floats sum[Rows][2] = {};
    for (const float* end = w + words * kPanel; w < end; w += kLanes * kPanel, x += Rows * kLanes) {
      ahead.fetch();
#pragma GCC unroll 8
      for (int k = 0; k < kLanes; k += 2) {
        const float* const own = w + k * kPanel;
        const Floats even[] = {load(own), load(own + kLanes)};
        const Floats odd[] = {load(own + kPanel), load(own + kPanel + kLanes)};
#pragma GCC unroll 8
        for (int row = 0; row < Rows; ++row) {
          const Floats first = spread(x + row * kLanes, k),
                       second = spread(x + row * kLanes, k + 1);
#pragma GCC unroll 2
          for (int half = 0; half < 2; ++half)
            sum[row][half] =
                add_pairs_of_sums(sum[row][half], first, odd[half], second, even[half]);
        }
      }
    }
#pragma GCC unroll 16
    for (int part = 0; part < 2 * Rows; ++part) {
      const Words excess = (Words)spread(x, part / 2) + read<Words>(w + part % 2 * kLanes);
      store(sums + part * kLanes, (Floats)((Words)sum[part / 2][part % 2] - excess));
    }
  }
};

#endif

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
  if (!multiplies_byte_quads() && has_many_rows(parts, count))
    return Multiplier(a, WinogradFormat(a), parts, count).run();
  if (!multiplies_byte_quads()) return Multiplier(a, Int8Format<2>(a), parts, count).run();
#endif
  Multiplier(a, Int8Format<4>(a), parts, count).run();
}

CAIRN_KERNEL(int8_embed, Int8Embed)

}  // namespace cairn
