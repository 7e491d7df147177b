// How attention's two products read the pages, and the words by which they multiply them.
//
// An Operands has:
//   kPerWord   the channels in a word of a query or of a key
//   keys       a vector of tokens, from a word's first channel in their block
//   put        stores a vector of a query's channels, from number `at` on
//   add        the product of two vectors of words, plus a sum
#pragma once

#include "pages.h"

namespace cairn {

template <class S>
struct Singles {
  using Stored = S;
  static constexpr int kPerWord = 1;

  static CAIRN_INLINE Floats keys(const Stored* from) { return load(from); }
  static CAIRN_INLINE void put(float* words, i64 at, Floats x) { store(words + at, x); }
  static CAIRN_INLINE Floats add(Floats a, Floats b, Floats sum) { return fused(a, b, sum); }
};

#ifdef CAIRN_BF16_PAIRS

// Twice as fast, and as exact. The values cannot use it, since their weights would be rounded.
struct Pairs {
  using Stored = Bf16;
  static constexpr int kPerWord = 2;

  static CAIRN_INLINE Floats keys(const Bf16* from) {
    const Ints places = lane_numbers() * 0x10001 + (kBlock << 16);
    return (Floats)_mm512_permutexvar_epi16((__m512i)places, read<__m512i>(from));
  }

  static CAIRN_INLINE void put(float* words, i64 at, Floats x) { store((Bf16*)words + at, x); }
  static CAIRN_INLINE Floats add(Floats a, Floats b, Floats sum) { return fused_pairs(a, b, sum); }
};

#endif

// One step of a tile's sums: each row's word times wide(0) to wide(Width - 1).
// The shorter side stays in registers while the other passes.
template <class Operands, int Rows, int Width, class Wide>
CAIRN_INLINE void add_products(Floats (&sum)[Rows][Width], const float* words, i64 stride,
                               Wide wide) {
  constexpr bool kIsFlat = Rows < Width;
  Floats factors[Rows], vectors[Width];
#pragma GCC unroll 24
  for (int at = 0; at < Rows * Width; ++at) {
    const int row = kIsFlat ? at % Rows : at / Width, v = kIsFlat ? at / Rows : at % Width;
    if (v == 0) factors[row] = (Floats)(read<std::uint32_t>(words + row * stride) + Words{});
    if (row == 0) vectors[v] = wide(v);
    sum[row][v] = Operands::add(factors[row], vectors[v], sum[row][v]);
  }
}

}  // namespace cairn
