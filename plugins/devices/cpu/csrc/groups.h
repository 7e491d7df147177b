// Packed weights with a scale for each group of inputs.
//
// A panel is its groups in turn, with k padded to kDepth. A group is [column] scales, then if it
// has them [column] zero points as int8, and then its codes as [word][column]. A word holds eight
// neighbours in k as nibbles or four as signed bytes, the first in its lowest bits.
//
// The codes themselves are multiplied, in registers, and each sum is then scaled and added to the
// total. Every height of tile does the same arithmetic, so a row does not depend on its batch.
#pragma once

#include "tiles.h"

namespace cairn {

// The numbers are those of Codes in groups.py.
enum class Codes : i64 { kNibbles, kBytes, kFp4, kNibblesForInt8 };

struct Grouping {
  Codes codes;
  Type scale_type;  // A kUint8 is the exponent of a power of two.
  i64 has_zeros;
  i64 size;  // A multiple of kDepth.

  i64 scale_bytes() const {
    return kPanel * (scale_type == Type::kFloat ? 4 : scale_type == Type::kUint8 ? 1 : 2);
  }
  i64 header_bytes() const { return scale_bytes() + has_zeros * kPanel; }
  i64 bytes_of(i64 codes_in_row) const { return codes_in_row / (codes == Codes::kBytes ? 1 : 2); }
  i64 panel_bytes(i64 width) const {
    return divide_up(width, size) * header_bytes() + bytes_of(round_up(width, kDepth)) * kPanel;
  }

  CAIRN_INLINE Floats scales(const char* header, int half) const {
    if (scale_type == Type::kBf16) return load((const Bf16*)header + half * kLanes);
    if (scale_type == Type::kHalf) return load((const Half*)header + half * kLanes);
    if (scale_type == Type::kFloat) return load((const float*)header + half * kLanes);
    return (Floats)(widen((const std::uint8_t*)header + half * kLanes) << 23);
  }

  CAIRN_INLINE Floats zeros(const char* header, int half) const {
    const Words bytes = widen((const std::uint8_t*)header + scale_bytes() + half * kLanes);
    return __builtin_convertvector((Ints)(bytes << 24) >> 24, Floats);
  }
};

// A turn is this many steps, each of which takes one word of each row of inputs.
constexpr int kTurn = 8;

// What the Formats of such weights share. A run is the inputs of a group that go into one sum, and
// a row's seed for it is a word from which that sum starts. A tile of inputs is
// [turn][row][kTurn], and then the seeds as [run][row].
//
// The Arithmetic has:
//   kInputs, kSteps          the inputs that a step takes, and the steps that a word of codes has
//   kLongestRun, kTakesZeros the most inputs in a sum, and whether `start` reads its zero points
//   weights_at, add_product  one step of the sums
//   start, finish            a sum from a seed and the zero points, and that sum as floats
template <class Arithmetic>
struct GroupFormat {
  static constexpr int kTurnInputs = kTurn * Arithmetic::kInputs;

  GroupFormat(const Grouping& grouping, i64 width)
      : grouping(grouping),
        width(width),
        padded(round_up(width, kDepth)),
        run(std::min(grouping.size, Arithmetic::kLongestRun)),
        turns(padded / kTurnInputs),
        depth(round_up(turns * kTurn + divide_up(padded, run), 16)),
        panel_bytes(grouping.panel_bytes(width)) {}

  float* seed_of(Place place, i64 run_number) const {
    return place.at<1>(turns * kTurn + run_number);
  }

  void announce(i64) const {}

  template <int Rows, int Panels>
  __attribute__((noinline)) void multiply(const float* x, const char* w, i64 stride, Ahead ahead,
                                          float* totals) const {
    const Grouping g = grouping;
    const i64 all = padded, each = run;
    const float* seeds = x + turns * kTurn * Rows;
    const char* header = w;
    for (int at = 0; at < Panels * Rows * kPanel; at += kLanes) store(totals + at, Floats{});
    for (i64 k = 0, group_end = 0; k < all; seeds += Rows) {
      if (k == group_end) {
        header = w;
        w += g.header_bytes();
        group_end += g.size;
      }
      Floats sum[Panels][2][Rows];
#pragma GCC unroll 8
      for (int part = 0; part < Panels * 2; ++part) {
        const bool given = Arithmetic::kTakesZeros && g.has_zeros;
        const Floats zeros = given ? g.zeros(header + part / 2 * stride, part % 2) : Floats{};
#pragma GCC unroll 12
        for (int row = 0; row < Rows; ++row)
          sum[part / 2][part % 2][row] = Arithmetic::start(word_at(seeds + row), zeros);
      }
      const i64 run_end = std::min(all, k + each);
      do {
        ahead.fetch();
        take_turn<Rows, Panels>(x, w, stride, sum);
        x += Rows * kTurn;
        w += kTurn / Arithmetic::kSteps * kPanel * 4;
      } while ((k += kTurnInputs) < run_end);
#pragma GCC unroll 8
      for (int part = 0; part < Panels * 2; ++part) {
        const Floats scales = g.scales(header + part / 2 * stride, part % 2);
#pragma GCC unroll 12
        for (int row = 0; row < Rows; ++row) {
          float* const total = totals + (part / 2 * Rows + row) * kPanel + part % 2 * kLanes;
          const Floats value = Arithmetic::finish(sum[part / 2][part % 2][row]);
          store(total, fused(value, scales, load(total)));
        }
      }
    }
  }

  const Grouping grouping;
  const i64 width, padded, run, turns, depth, panel_bytes;

 private:
  static CAIRN_INLINE Floats word_at(const float* x) {
    return (Floats)(read<std::uint32_t>(x) + Words{});
  }

  template <int Rows, int Panels>
  static CAIRN_INLINE void take_turn(const float* x, const char* w, i64 stride,
                                     Floats (&sum)[Panels][2][Rows]) {
    constexpr int kSteps = Arithmetic::kSteps;
#pragma GCC unroll 8
    for (int step = 0; step < kTurn; ++step) {
      // Or the compiler keeps the codes for the next step, and runs out of registers.
      if constexpr (Rows > 2) asm volatile("" : "+r"(w));
#pragma GCC unroll 4
      for (int panel = 0; panel < Panels; ++panel) {
        const char* words = w + panel * stride + step / kSteps * kPanel * 4;
        const Floats low = Arithmetic::weights_at(read<Words>(words), step % kSteps);
        const Floats high = Arithmetic::weights_at(read<Words>(words + 4 * kLanes), step % kSteps);
#pragma GCC unroll 12
        for (int row = 0; row < Rows; ++row) {
          const Spread input = spread(x + row * kTurn, step);
          sum[panel][0][row] = Arithmetic::add_product(input, low, sum[panel][0][row]);
          sum[panel][1][row] = Arithmetic::add_product(input, high, sum[panel][1][row]);
        }
      }
    }
  }
};

struct GroupProduct {
  Product product;
  Grouping grouping;
  i64 mixing;
  const std::int32_t* order;  // Null, or for each matrix and k, which of the `inputs` it meets.
  i64 inputs;
  const i64* counts;  // Null if there is one matrix.
  i64 matrices, rows;
};

void multiply_by_floats(const GroupProduct& product, const Part* parts, i64 count);
void multiply_by_int8(const GroupProduct& product, const Part* parts, i64 count);

}  // namespace cairn
