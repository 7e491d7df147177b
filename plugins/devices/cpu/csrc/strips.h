// Small matrix products, in register tiles that are 16 floats wide on any processor.
#pragma once

#include "runtime.h"

namespace cairn {

constexpr int kStrip = 16;
constexpr int kVectors = kStrip / kLanes;
// A height that divides 16, with eight sums in flight.
constexpr int kStripRows = 8 / kVectors;

// sum[row] += the sum over i < count of a[row * a_stride + i * a_step] * b[i * b_stride + 0..16].
template <int Rows, class T>
CAIRN_INLINE void accumulate(Floats (&sum)[Rows][kVectors], const float* a, i64 a_stride,
                             const T* b, i64 b_stride, i64 count, i64 a_step = 1) {
#pragma GCC unroll 2
  for (i64 i = 0; i < count; ++i, a += a_step, b += b_stride) {
    Floats wide[kVectors];
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) wide[v] = load(b + v * kLanes);
#pragma GCC unroll 12
    for (int row = 0; row < Rows; ++row) {
      const Floats factor = splat(a[row * a_stride]);
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) sum[row][v] = fused(factor, wide[v], sum[row][v]);
    }
  }
}

// sum[row][v] = start(row, v).
template <int Rows, int Width, class Start>
CAIRN_INLINE void start_sums(Floats (&sum)[Rows][Width], Start start) {
#pragma GCC unroll 12
  for (int row = 0; row < Rows; ++row)
#pragma GCC unroll 16
    for (int v = 0; v < Width; ++v) sum[row][v] = start(row, v);
}

template <int Rows, int Width>
CAIRN_INLINE void store_sums(const Floats (&sum)[Rows][Width], float* to, i64 stride) {
#pragma GCC unroll 12
  for (int row = 0; row < Rows; ++row)
#pragma GCC unroll 16
    for (int v = 0; v < Width; ++v) store(to + row * stride + v * kLanes, sum[row][v]);
}

}  // namespace cairn
