// How a row of inputs becomes int8: a Hadamard transform, a scale, and rounding.
#pragma once

#include "products.h"

namespace cairn {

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
#pragma GCC unroll 16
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

struct MixedRow {
  const float* values;  // Padded with zeros to kInt8Depth, and good until the thread's next row.
  float scale;          // What makes the largest 127.
  float poison;         // 0, or NaN unless all are finite: a NaN would become a plausible byte.
};

template <class T>
MixedRow mixed_row(const T* x, i64 width, i64 mixing) {
  static thread_local Scratch scratch;
  const i64 padded = round_up(width, kInt8Depth);
  float* const row = scratch.reserve(padded);
  Ints peak = (Ints)splat(1e-30f);  // As integers, sizes keep their order, with NaN on top.
  T end[kInt8Depth] = {};
  std::copy(x + width / kInt8Depth * kInt8Depth, x + width, end);
  for (i64 k = 0; k < padded; k += kInt8Depth) {
    const T* const from = k + kInt8Depth <= width ? x + k : end;
    Floats values[kInt8Depth / kLanes];
#pragma GCC unroll 16
    for (i64 at = 0; at < kInt8Depth; at += kLanes) values[at / kLanes] = load(from + at);
    // The usual width, as a constant, keeps the values in registers.
    if (mixing == kInt8Depth)
      mix(values, kInt8Depth);
    else if (mixing > 1)
      mix(values, mixing);
#pragma GCC unroll 16
    for (i64 at = 0; at < kInt8Depth; at += kLanes) {
      const Ints size = (Ints)values[at / kLanes] & 0x7fffffff;
      peak = size > peak ? size : peak;
      store(row + k + at, values[at / kLanes]);
    }
  }
  return {row, max_of((Floats)peak) / 127, sum_of((Floats)peak * 0.0f)};
}

CAIRN_INLINE Ints nearest_bytes(Floats x) {
  const Floats low = larger(x, splat(-128));
  // After this sum, the nearest integer sits in the low bits of the mantissa.
  return (Ints)((low < 127.0f ? low : splat(127)) + 0x1.8p23f) - 0x4b400000;
}

// Each lane must be from -128 to 127.
CAIRN_INLINE void store_bytes(void* to, Ints codes) {
#if defined(__AVX2__) && CAIRN_LANES == 8
  const __m256i wide = (__m256i)codes;
  const __m128i halves =
      _mm_packs_epi32(_mm256_castsi256_si128(wide), _mm256_extracti128_si256(wide, 1));
  _mm_storel_epi64((__m128i*)to, _mm_packs_epi16(halves, halves));
#else
  const Bytes narrow = __builtin_convertvector(codes, Bytes);
  std::memcpy(to, &narrow, sizeof narrow);
#endif
}

}  // namespace cairn
