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

#ifdef CAIRN_SHORT_PAIRS

// The same sums for many rows, from a panel whose turns are [column] scales in fp32 and then
// [step][column] words of bytes.
struct UnpackedNibbles : Int8Inputs<ShortQuads> {
  static constexpr int kTurnWords = (1 + kTurn) * kPanel;

  using Int8Inputs::Int8Inputs;

  const char* unpacked(const char* w) const {
    static thread_local Scratch scratch;
    float* const start = scratch.reserve(turns * kTurnWords);
    const Grouping g = grouping;
    const char* header = w;
    i64 left = 0;
    for (float *out = start, *end = out + turns * kTurnWords; out < end; out += kTurnWords) {
      if (left == 0) header = w, w += g.header_bytes(), left = g.size;
      store(out, g.scales(header, 0));
      store(out + kLanes, g.scales(header, 1));
#pragma GCC unroll 16
      for (int at = 0; at < 2 * kTurn; ++at)
        store(out + kPanel + at * kLanes, weights_at(w, at / 2, at % 2));
      w += g.bytes_of(kDepth) * kPanel, left -= kDepth;
    }
    return (const char*)start;
  }

  template <int Rows, int Panels>
  void multiply(const float* x, const char* w, i64 stride, Ahead ahead, float* totals) const {
    if constexpr (Panels > 1)
      Int8Inputs::multiply<Rows, Panels>(x, w, stride, ahead, totals);
    else
      multiply_unpacked<Rows>(x, (const float*)w, ahead, totals);
  }

 private:
  template <int Rows>
  __attribute__((noinline)) void multiply_unpacked(const float* x, const float* w, Ahead ahead,
                                                   float* totals) const {
    for (int at = 0; at < Rows * kPanel; at += kLanes) store(totals + at, Floats{});
    const float *seeds = x + turns * kTurn * Rows, *const end = seeds;
    for (; x < end; x += Rows * kTurn, seeds += Rows, w += kTurnWords) {
      ahead.fetch();
      keep_in_memory<Rows>(totals);
      const auto weights = [&](int step, int half) {
        return load(w + (1 + step) * kPanel + half * kLanes);
      };
      take_band<Rows>(x, seeds, weights, {load(w), load(w + kLanes)}, totals);
    }
  }
};

#endif

}  // namespace

void multiply_by_int8(const GroupProduct& a, const Part* parts, i64 count) {
#ifdef CAIRN_SHORT_PAIRS
  if (!multiplies_byte_quads() && has_many_rows(parts, count))
    return Multiplier(a.product, UnpackedNibbles(a), parts, count).run();
  if (!multiplies_byte_quads())
    return Multiplier(a.product, Int8Inputs<ShortQuads>(a), parts, count).run();
#endif
  Multiplier(a.product, Int8Inputs<Quads>(a), parts, count).run();
}

}  // namespace cairn
