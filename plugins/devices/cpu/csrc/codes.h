// The int8 cache: its codes, and where their scales are.
#pragma once

#include "runtime.h"

namespace cairn {

struct Code {
  std::int8_t steps;
};

CAIRN_INLINE Floats load(const Code* from) {
#if defined(__AVX512F__) && CAIRN_LANES == 16
  const Ints wide = (Ints)_mm512_cvtepi8_epi32(read<__m128i>(from));
#elif defined(__AVX2__) && CAIRN_LANES == 8
  const Ints wide = (Ints)_mm256_cvtepi8_epi32(_mm_loadl_epi64((const __m128i*)from));
#else
  const Ints wide = (Ints)(widen((const std::uint8_t*)from) << 24) >> 24;
#endif
  return __builtin_convertvector(wide, Floats);
}

// Those of the keys, or of the values, of a cache with heads. It has one sort, or as floats none.
struct HeadScales {
  float* by_token;  // [block][head][token]
  i64 block_stride;
  const float* by_channel;      // [head][width]
  const std::int32_t* offsets;  // Beside `by_channel`.

  Floats offsets_at(i64 channel) const {
    return __builtin_convertvector(read<Ints>(offsets + channel), Floats);
  }
};

// An entry that all heads share. Its bytes lie in the cache's keys, and beside them in its values.
struct EntryForm {
  enum Layout : i64 {
    kFloats = 0,  // The vector, and beside it the rotary key.
    kPacked = 1,  // The codes, the rotary key, and a float for each tile.
    kApart = 2,   // The codes, and beside them one Half.
  };

  Layout layout;
  i64 width, turned, tiles;

  template <class T>
  i64 scales_offset() const {
    return width + turned * sizeof(T);
  }

  // Writes one entry as floats. The rotary key has the model's type T.
  template <class T>
  void decode(const void* own, const void* beside, float* vector, float* rotary) const {
    if (layout == kFloats) {
      convert((const T*)own, vector, width);
      convert((const T*)beside, rotary, turned);
      return;
    }
    const Code* codes = (const Code*)own;
    for (i64 tile = 0, size = width / tiles; tile < tiles; ++tile) {
      const float scale = layout == kApart
                              ? from_half(Shorts{} + read<std::uint16_t>(beside))[0]
                              : read<float>(codes + scales_offset<T>() + 4 * tile);
      for (i64 at = tile * size, stop = at + size; at < stop; at += kLanes)
        store(vector + at, load(codes + at, stop - at) * scale, stop - at);
    }
    if (layout == kPacked) convert((const T*)(codes + width), rotary, turned);
  }
};

}  // namespace cairn
