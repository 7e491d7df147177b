// Nibbles in groups, times inputs that are rounded to int8 as they are packed.
//
// The codes are the unsigned side of the instructions, so a seed is -8 times the sum of its run.
#include "groups.h"
#include "integers.h"
#include "rounding.h"

namespace cairn {
namespace {

// A step takes the low or the high nibbles of a word, and sums them in int32.
struct Quads {
  static constexpr int kInputs = 4, kSteps = 2;
  static constexpr i64 kLongestRun = std::numeric_limits<i64>::max();
  static constexpr bool kTakesZeros = false;

  static CAIRN_INLINE Floats weights_at(Words codes, int step) {
    return (Floats)(codes >> 4 * step & 0x0f0f0f0f);
  }

  static CAIRN_INLINE Floats add_product(Spread input, Floats weights, Floats sum) {
    return add_quads(sum, weights, input);
  }

  static std::int32_t seed(std::int32_t sum) { return -8 * sum; }
  static CAIRN_INLINE Floats start(Floats seed, Floats) { return seed; }

  static CAIRN_INLINE Floats finish(Floats sum) {
    return __builtin_convertvector((Ints)sum, Floats);
  }
};

#ifdef CAIRN_SHORT_PAIRS

// Without VNNI, a word is two sums in int16. Over 32 inputs of at most 127, both end in range.
struct ShortQuads : Quads {
  static constexpr i64 kLongestRun = 32;

  static CAIRN_INLINE Floats add_product(Spread input, Floats weights, Floats sum) {
    return add_nibble_pairs(sum, weights, input);
  }

  static std::int32_t seed(std::int32_t sum) { return Quads::seed(sum) & 0xffff; }
  static CAIRN_INLINE Floats finish(Floats sum) { return Quads::finish(sum_of_halves(sum)); }
};

#endif

template <class Arithmetic>
struct Int8Inputs : GroupFormat<Arithmetic> {
  using Note = float;  // The row's scale.

  explicit Int8Inputs(const GroupProduct& a)
      : GroupFormat<Arithmetic>(a.grouping, a.product.depth), mixing(a.mixing) {}

  template <class T>
  Note pack_row(const T* x, Place place) const {
    const MixedRow row = mixed_row(x, this->width, mixing);
    const i64 padded = this->padded, run = this->run;
    for (i64 start = 0, number = 0; start < padded; start += run, ++number) {
      Ints total = {};
      for (i64 k = start; k < std::min(padded, start + run); k += kDepth) {
        char* const turn = (char*)place.at<kTurn>(k / 4);
#pragma GCC unroll 8
        for (int at = 0; at < kDepth; at += kLanes) {
          const Ints codes = nearest_bytes(load(row.values + k + at) / row.scale);
          store_bytes(turn + at, codes);
          total += codes;
        }
      }
      const std::int32_t seed = Arithmetic::seed(sum_of(__builtin_convertvector(total, Floats)));
      std::memcpy(this->seed_of(place, number), &seed, 4);
    }
    return row.scale + row.poison;
  }

  auto finisher(i64, i64) const {
    return [](Floats sum, Note scale) { return sum * scale; };
  }

  const i64 mixing;
};

}  // namespace

void multiply_by_int8(const GroupProduct& a, const Part* parts, i64 count) {
#ifdef CAIRN_SHORT_PAIRS
  if (!multiplies_byte_quads())
    return Multiplier(a.product, Int8Inputs<ShortQuads>(a), parts, count).run();
#endif
  Multiplier(a.product, Int8Inputs<Quads>(a), parts, count).run();
}

}  // namespace cairn
