// Rounding float weights to four bits while they load. Each lane takes one row of the matrix.
#include "runtime.h"

namespace cairn {
namespace {

constexpr int kGroup = 32, kBlock = 64;
constexpr float kPeakCodes[] = {-7.2f, -7.8f, -8.4f, -9.0f};

struct RoundToInt4 {
  const float* values;   // [blocks][kBlock][rows]
  const float* passing;  // [blocks][to][from]
  float* codes;          // Like the values.
  float* scales;         // [blocks][groups][rows]
  i64 blocks, rows;
};

CAIRN_INLINE Floats nearest_code(Floats x) {
  const Floats low = larger(x, splat(-8));
  return ((low < 7.0f ? low : splat(7)) + 0x1.8p23f) - 0x1.8p23f;
}

Floats best_scale(const Floats* group) {
  Floats low = group[0], high = group[0], best = splat(1e-30f), most = {};
  for (int at = 1; at < kGroup; ++at) {
    low = group[at] < low ? group[at] : low;
    high = larger(group[at], high);
  }
  const Floats peak = high > -low ? high : low;
  for (const float peak_code : kPeakCodes) {
    const Floats factor = peak_code / peak;
    Floats overlap = {}, energy = {};
    for (int at = 0; at < kGroup; ++at) {
      const Floats code = nearest_code(group[at] * factor);
      overlap = fused(code, group[at], overlap);
      energy = fused(code, code, energy);
    }
    const Floats scale = overlap / energy, gain = scale * overlap;
    best = gain > most ? scale : best;
    most = larger(gain, most);
  }
  Bf16 narrow[kLanes];
  store(narrow, best);
  return load(narrow);
}

void round_to_int4(const RoundToInt4& a) {
  const i64 strips = divide_up(a.rows, kLanes);
  parallel_for(a.blocks * strips, [&](i64 task) {
    const i64 block = task / strips, row = task % strips * kLanes, left = a.rows - row;
    const i64 first = block * kBlock * a.rows + row;
    const float* const passing = a.passing + block * kBlock * kBlock;
    Floats values[kBlock], scale = {};
    for (int at = 0; at < kBlock; ++at) values[at] = load(a.values + first + at * a.rows, left);
    for (int at = 0; at < kBlock; ++at) {
      if (at % kGroup == 0) {
        scale = best_scale(values + at);
        store(a.scales + (block * kBlock + at) / kGroup * a.rows + row, scale, left);
      }
      const Floats code = nearest_code(values[at] / scale), gap = fused(code, scale, -values[at]);
      store(a.codes + first + at * a.rows, code, left);
      for (int later = at + 1; later < kBlock; ++later)
        values[later] = fused(splat(passing[later * kBlock + at]), gap, values[later]);
    }
  });
}

}  // namespace

CAIRN_KERNEL(round_to_int4, RoundToInt4)

}  // namespace cairn
