// Packed weights with a scale for each group of inputs.
//
// A panel is its groups in turn, with k padded to kDepth. A group is [column] scales, then if it
// has them [column] zero points as int8, and then its codes as [word][column]. A word holds eight
// neighbours in k as nibbles or four as signed bytes, the first in its lowest bits. For int8
// inputs, the first four nibbles are the bytes' low ones, and the others their high ones.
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
struct GroupFormat : AsStored {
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
  void multiply(const float* x, const char* w, i64 stride, Ahead ahead, float* totals) const {
    for (int at = 0; at < Panels * Rows * kPanel; at += kLanes) store(totals + at, Floats{});
    if constexpr (kTurnInputs == kDepth)
      if (run == kDepth) return multiply_turns<Rows, Panels>(x, w, stride, ahead, totals);
    multiply_runs<Rows, Panels>(x, w, stride, ahead, totals);
  }

  const Grouping grouping;
  const i64 width, padded, run, turns, depth, panel_bytes;

 protected:
  // For runs of one turn, in which scaling the sums would otherwise take as long as making them.
  template <int Rows, int Panels>
  __attribute__((noinline)) void multiply_turns(const float* x, const char* w, i64 stride,
                                                Ahead ahead, float* totals) const {
    static_assert(!Arithmetic::kTakesZeros);
    const Grouping g = grouping;
    const float *seeds = x + turns * kTurn * Rows, *const end = seeds;
    const char* header = w;
    for (i64 left = 0; x < end; x += Rows * kTurn, seeds += Rows, left -= kDepth) {
      if (left == 0) header = w, w += g.header_bytes(), left = g.size;
      ahead.fetch();
      keep_in_memory<Rows>(totals);
#pragma GCC unroll 4
      for (int panel = 0; panel < Panels; ++panel) {
        const Floats scales[] = {g.scales(header + panel * stride, 0),
                                 g.scales(header + panel * stride, 1)};
        take_run<Rows>(x, seeds, w + panel * stride, scales, totals + panel * Rows * kPanel);
      }
      w += kTurn / Arithmetic::kSteps * kPanel * 4;
    }
  }

  // If the registers hold a turn's weights, bands of rows pass over them, and the processor scales
  // one band while it multiplies the next.
  template <int Rows>
  static CAIRN_INLINE void take_run(const float* x, const float* seeds, const char* w,
                                    const Floats (&scales)[2], float* totals) {
    constexpr int kBand = 4;
    if constexpr (Rows <= kBand || kTileRows < 2 * kBand) {
      const auto unpacked = [&](int step, int half) {
        keep_in_memory<Rows>(w);
        return weights_at(w, step, half);
      };
      take_band<Rows>(x, seeds, unpacked, scales, totals);
    } else {
      Floats weights[kTurn][2];
#pragma GCC unroll 16
      for (int at = 0; at < 2 * kTurn; ++at)
        weights[at / 2][at % 2] = weights_at(w, at / 2, at % 2);
      const auto held = [&](int step, int half) { return weights[step][half]; };
#pragma GCC unroll 1
      for (int band = 0; band < Rows / kBand; ++band) {
        take_band<kBand>(x, seeds, held, scales, totals);
        x += kBand * kTurn, seeds += kBand, totals += kBand * kPanel;
      }
      if constexpr (Rows % kBand > 0) take_band<Rows % kBand>(x, seeds, held, scales, totals);
    }
  }

  template <int Rows, class Weights>
  static CAIRN_INLINE void take_band(const float* x, const float* seeds, Weights weights,
                                     const Floats (&scales)[2], float* totals) {
    Floats sum[2][Rows];
    start<Rows>(seeds, Floats{}, sum[0]);
    start<Rows>(seeds, Floats{}, sum[1]);
#pragma GCC unroll 8
    for (int step = 0; step < kTurn; ++step)
      take_step<Rows>(x, step, weights(step, 0), weights(step, 1), sum);
    finish<Rows>(sum[0], scales[0], totals);
    finish<Rows>(sum[1], scales[1], totals + kLanes);
  }

  template <int Rows, int Panels>
  __attribute__((noinline)) void multiply_runs(const float* x, const char* w, i64 stride,
                                               Ahead ahead, float* totals) const {
    const Grouping g = grouping;
    const i64 all = padded, each = run;
    const float* seeds = x + turns * kTurn * Rows;
    const char* header = w;
    for (i64 k = 0, group_end = 0; k < all; seeds += Rows) {
      if (k == group_end) header = w, w += g.header_bytes(), group_end += g.size;
      const i64 run_end = std::min(all, k + each);
      for (i64 turn = k; turn < run_end; turn += kTurnInputs) ahead.fetch();
      Floats sum[Panels][2][Rows];
#pragma GCC unroll 8
      for (int part = 0; part < Panels * 2; ++part) {
        const bool given = Arithmetic::kTakesZeros && g.has_zeros;
        const Floats zeros = given ? g.zeros(header + part / 2 * stride, part % 2) : Floats{};
        start<Rows>(seeds, zeros, sum[part / 2][part % 2]);
      }
      do {
#pragma GCC unroll 32
        for (int at = 0; at < kTurn * Panels; ++at) {
          const int step = at / Panels, panel = at % Panels;
          keep_in_memory<Rows>(w);
          const char* own = w + panel * stride;
          take_step<Rows>(x, step, weights_at(own, step, 0), weights_at(own, step, 1), sum[panel]);
        }
        x += Rows * kTurn;
        w += kTurn / Arithmetic::kSteps * kPanel * 4;
      } while ((k += kTurnInputs) < run_end);
      keep_in_memory<Rows>(totals);
#pragma GCC unroll 8
      for (int part = 0; part < Panels * 2; ++part)
        finish<Rows>(sum[part / 2][part % 2], g.scales(header + part / 2 * stride, part % 2),
                     totals + part / 2 * Rows * kPanel + part % 2 * kLanes);
    }
  }

  // Or the compiler keeps what it read there for later, and spills the sums.
  template <int Rows, class T>
  static CAIRN_INLINE void keep_in_memory(T*& pointer) {
    if constexpr (Rows > 2) asm volatile("" : "+r"(pointer));
  }

  static CAIRN_INLINE Floats weights_at(const char* w, int step, int half) {
    const char* words = w + (step / Arithmetic::kSteps * kPanel + half * kLanes) * 4;
    return Arithmetic::weights_at(read<Words>(words), step % Arithmetic::kSteps);
  }

  template <int Rows>
  static CAIRN_INLINE void start(const float* seeds, Floats zeros, Floats (&sum)[Rows]) {
#pragma GCC unroll 12
    for (int row = 0; row < Rows; ++row)
      sum[row] = Arithmetic::start((Floats)(read<std::uint32_t>(seeds + row) + Words{}), zeros);
  }

  template <int Rows>
  static CAIRN_INLINE void take_step(const float* x, int step, Floats low, Floats high,
                                     Floats (&sum)[2][Rows]) {
#pragma GCC unroll 12
    for (int row = 0; row < Rows; ++row) {
      const Spread input = spread(x + row * kTurn, step);
      sum[0][row] = Arithmetic::add_product(input, low, sum[0][row]);
      sum[1][row] = Arithmetic::add_product(input, high, sum[1][row]);
    }
  }

  template <int Rows>
  static CAIRN_INLINE void finish(const Floats (&sum)[Rows], Floats scales, float* totals) {
#pragma GCC unroll 12
    for (int row = 0; row < Rows; ++row, totals += kPanel)
      store(totals, fused(Arithmetic::finish(sum[row]), scales, load(totals)));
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
