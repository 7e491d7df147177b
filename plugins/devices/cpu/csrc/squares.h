// Arm's matrix instructions, which multiply two rows by two columns, two words deep.
//
// They read the usual panels, and pair up each column's words in registers. Tiles of any height
// use them, so a row does not depend on its batch.
#pragma once

#include "tiles.h"

#if defined(CAIRN_NEON) && defined(__ARM_FEATURE_MATMUL_INT8) && \
    defined(__ARM_FEATURE_BF16_VECTOR_ARITHMETIC)
#define CAIRN_SQUARES

namespace cairn {

// A square's sums are [column][row]. Each of these takes two words for each column and each row.
struct Bf16Squares {
  static CAIRN_INLINE Floats add(Floats sum, Floats columns, Floats rows) {
    return vbfmmlaq_f32(sum, (bfloat16x8_t)columns, (bfloat16x8_t)rows);
  }
};

// The columns' bytes are unsigned.
struct ByteSquares {
  static CAIRN_INLINE Floats add(Floats sum, Floats columns, Floats rows) {
    return (Floats)vusmmlaq_s32((int32x4_t)sum, (uint8x16_t)columns, (int8x16_t)rows);
  }
};

// As multiply_whole, but x is [k / 2][Rows][2].
template <int Rows, int Panels, class Squares>
__attribute__((noinline)) void multiply_squares(const float* x, const char* w, i64 stride,
                                                i64 depth, Ahead ahead, float* sums) {
  constexpr int kPairs = divide_up(Rows, 2);
  Floats sum[Panels][2][kPairs][2] = {};
  for (i64 k = 0; k < depth; k += 2, w += 2 * kPanel * 4, x += 2 * Rows) {
    if (k % kLanes == 0) ahead.fetch();
    Floats rows[kPairs];
#pragma GCC unroll 4
    for (int pair = 0; pair < kPairs; ++pair)
      rows[pair] = 2 * pair + 1 < Rows ? vld1q_f32(x + 4 * pair)
                                       : vcombine_f32(vld1_f32(x + 4 * pair), vdup_n_f32(0));
#pragma GCC unroll 8
    for (int part = 0; part < Panels * 2; ++part) {
      const float* words = (const float*)(w + part / 2 * stride) + part % 2 * kLanes;
      const Floats first = load(words), second = load(words + kPanel);
      const Floats low = vzip1q_f32(first, second), high = vzip2q_f32(first, second);
#pragma GCC unroll 4
      for (int pair = 0; pair < kPairs; ++pair) {
        Floats(&squares)[2] = sum[part / 2][part % 2][pair];
        squares[0] = Squares::add(squares[0], low, rows[pair]);
        squares[1] = Squares::add(squares[1], high, rows[pair]);
      }
    }
  }
#pragma GCC unroll 16
  for (int part = 0; part < Panels * Rows * 2; ++part) {
    const int row = part / 2 % Rows;
    const auto& [low, high] = sum[part / 2 / Rows][part % 2][row / 2];
    store(sums + part * kLanes, row % 2 ? vuzp2q_f32(low, high) : vuzp1q_f32(low, high));
  }
}

}  // namespace cairn

#endif
