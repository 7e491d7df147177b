// Exact sums of products of bytes, in 32 bits.
//
// x86's vpmaddubsw saturates at 16 bits, so it serves only nibbles. The vectors are Floats only
// in name, as those of the tiles are: with casts between them, the compiler spills the sums.
#pragma once

#include "simd.h"

#if defined(__AVX512F__) && CAIRN_LANES == 16 || defined(__AVX2__) && CAIRN_LANES == 8
#define CAIRN_SHORT_PAIRS
#include <cpuid.h>
#endif

namespace cairn {

// A compiler that lacks this header may come with an assembler that lacks the 256-bit instruction.
#if defined(CAIRN_SHORT_PAIRS) && (CAIRN_LANES == 16 || __has_include(<avxvnniintrin.h>))

// Whether the processor has VNNI, at the width of this build.
inline bool multiplies_byte_quads() {
  static const bool has = [] {
    unsigned a = 0, b = 0, c = 0, d = 0;
    __get_cpuid_count(7, kLanes == 16 ? 0 : 1, &a, &b, &c, &d);
    return (kLanes == 16 ? c >> 11 : a >> 4) & 1;
  }();
  return has;
}

// In each word: sum + four unsigned bytes of `a` times four signed ones of `b`.
CAIRN_INLINE Floats add_quads(Floats sum, Floats a, Floats b) {
#if CAIRN_LANES == 16
  asm volatile("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
#else
  asm volatile("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
#endif
  return sum;
}

#elif defined(CAIRN_NEON)

// Here the bytes of `a` are signed too, which is the same for nibbles.
CAIRN_INLINE Floats add_quads(Floats sum, Floats a, Spread b) {
  return b.at_lane([&](auto lane) {
#ifdef __ARM_FEATURE_DOTPROD
    return (Floats)vdotq_laneq_s32((Ints)sum, (int8x16_t)a, (int8x16_t)b.words, lane.value);
#else
    const int8x16_t left = (int8x16_t)a, right = (int8x16_t)vdupq_laneq_f32(b.words, lane.value);
    const Ints low = vpaddlq_s16(vmull_s8(vget_low_s8(left), vget_low_s8(right)));
    return (Floats)((Ints)sum + vpaddq_s32(low, vpaddlq_s16(vmull_high_s8(left, right))));
#endif
  });
}

#else

#ifdef CAIRN_SHORT_PAIRS
inline bool multiplies_byte_quads() { return false; }
#else
inline bool multiplies_byte_quads() { return true; }
#endif

CAIRN_INLINE Floats add_quads(Floats sum, Floats a, Floats b) {
  Ints total = (Ints)sum;
  for (int shift = 0; shift < 32; shift += 8)
    total += ((Ints)a >> shift & 255) * ((Ints)((Words)b << (24 - shift)) >> 24);
  return (Floats)total;
}

#endif

#ifdef CAIRN_SHORT_PAIRS

// The same for two int16. Unless volatile, the sums would be regrouped, and spilled.
CAIRN_INLINE Floats add_pairs(Floats sum, Floats a, Floats b) {
  Ints products;
  asm volatile("vpmaddwd %3, %2, %1; vpaddd %1, %0, %0"
               : "+v"(sum), "=&v"(products)
               : "v"(a), "v"(b));
  return sum;
}

// add_pairs(sum, a + b, c + d), with those sums in int16.
CAIRN_INLINE Floats add_pairs_of_sums(Floats sum, Floats a, Floats b, Floats c, Floats d) {
  Ints left, right;
  asm volatile("vpaddw %4, %3, %1; vpaddw %6, %5, %2; vpmaddwd %2, %1, %1; vpaddd %1, %0, %0"
               : "+v"(sum), "=&v"(left), "=&v"(right)
               : "v"(a), "v"(b), "v"(c), "v"(d));
  return sum;
}

// Lanes 0 and 1 change places, as do 2 and 3, and so on.
CAIRN_INLINE Floats neighbours(Floats x) {
  asm("vpshufd $0xb1, %0, %0" : "+v"(x));
  return x;
}

// In each int16: sum + two nibbles of `a` times two signed bytes of `b`.
CAIRN_INLINE Floats add_nibble_pairs(Floats sum, Floats a, Floats b) {
  Ints products;
  asm volatile("vpmaddubsw %3, %2, %1; vpaddw %1, %0, %0"
               : "+v"(sum), "=&v"(products)
               : "v"(a), "v"(b));
  return sum;
}

// The sum of each word's two int16.
CAIRN_INLINE Floats sum_of_halves(Floats x) {
  asm("vpmaddwd %1, %0, %0" : "+v"(x) : "v"(Words{} + 0x10001));
  return x;
}

// The even or the odd ones of unsigned bytes, as int16.
CAIRN_INLINE Floats every_other(Floats bytes, bool odd) {
  typedef std::uint16_t Halves __attribute__((vector_size(4 * kLanes)));
  return (Floats)(odd ? (Halves)bytes >> 8 : (Halves)bytes & 255);
}

#endif

}  // namespace cairn
