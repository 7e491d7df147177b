// Vectors of floats, and the element types that they are loaded from and stored to.
//
// The kernels are written once, in the compiler's vector extensions, and built for each
// instruction set. The arithmetic that differs between them is here, in integers.h and squares.h.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <limits>
#include <type_traits>

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define CAIRN_INLINE inline __attribute__((always_inline))

namespace cairn {

using i64 = std::int64_t;

// CAIRN_LANES may be forced, to test the 16-lane code on a processor without AVX-512.
#ifndef CAIRN_LANES
#if defined(__AVX512F__)
#define CAIRN_LANES 16
#elif defined(__AVX2__)
#define CAIRN_LANES 8
#else
#define CAIRN_LANES 4
#endif
#endif

constexpr int kLanes = CAIRN_LANES;
// Rows of a register tile that is two vectors wide.
#if defined(__aarch64__) && CAIRN_LANES == 4
#define CAIRN_NEON
constexpr int kTileRows = 8;  // 16 of the 32 registers, and 8 more for the rows' inputs.
#else
constexpr int kTileRows = kLanes == 16 ? 12 : 6;  // 24 of AVX-512's 32 registers, or 12 of 16.
#endif
constexpr float kInfinity = std::numeric_limits<float>::infinity();

typedef float Floats __attribute__((vector_size(4 * kLanes)));
typedef std::int32_t Ints __attribute__((vector_size(4 * kLanes)));
typedef std::uint32_t Words __attribute__((vector_size(4 * kLanes)));
typedef std::uint16_t Shorts __attribute__((vector_size(2 * kLanes)));
typedef std::uint8_t Bytes __attribute__((vector_size(kLanes)));

struct Bf16 {
  std::uint16_t bits;
};
struct Half {
  std::uint16_t bits;
};

// The numbers are those of DTYPES in _native.py. Only a packed weight can be kUint8 or kInt8.
enum class Type : i64 { kFloat = 0, kBf16 = 1, kHalf = 2, kUint8 = 3, kInt8 = 4 };

// Calls `body` with a value of the C++ type that `type` names.
template <class Body>
CAIRN_INLINE void with_type(Type type, Body body) {
  if (type == Type::kFloat)
    body(float{});
  else if (type == Type::kBf16)
    body(Bf16{});
  else
    body(Half{});
}

// Calls `body` with `count`, which is from 1 to Most, as a compile-time constant.
template <int Most, class Body>
CAIRN_INLINE void with_count(i64 count, Body body) {
  if (count == Most)
    body(std::integral_constant<int, Most>{});
  else if constexpr (Most > 1)
    with_count<Most - 1>(count, body);
}

constexpr i64 divide_up(i64 value, i64 step) { return (value + step - 1) / step; }
constexpr i64 round_up(i64 value, i64 step) { return divide_up(value, step) * step; }

template <class Vector>
CAIRN_INLINE Vector read(const void* from) {
  Vector value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

CAIRN_INLINE Floats splat(float value) { return value - Floats{}; }

CAIRN_INLINE Ints lane_numbers() {
  static constexpr std::int32_t numbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return read<Ints>(numbers);
}

CAIRN_INLINE Floats load(const float* from) { return read<Floats>(from); }
CAIRN_INLINE void store(float* to, Floats value) { std::memcpy(to, &value, sizeof value); }

constexpr float kFp4Values[] = {0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6};

// from_fp4 reads the low four bits of each word.
#if defined(__AVX512F__) && CAIRN_LANES == 16

CAIRN_INLINE Floats fused(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
CAIRN_INLINE Words widen(Shorts x) { return (Words)_mm512_cvtepu16_epi32((__m256i)x); }
CAIRN_INLINE Floats from_half(Shorts x) { return _mm512_cvtph_ps((__m256i)x); }
CAIRN_INLINE Shorts to_half(Floats x) { return (Shorts)_mm512_cvtps_ph(x, 0); }
CAIRN_INLINE Words widen(const std::uint8_t* x) {
  return (Words)_mm512_cvtepu8_epi32(read<__m128i>(x));
}
CAIRN_INLINE Floats from_fp4(Words x) {
  return _mm512_permutexvar_ps((__m512i)x, load(kFp4Values));
}
CAIRN_INLINE float sum_of(Floats x) { return _mm512_reduce_add_ps(x); }

// On some of these processors, one instruction multiplies pairs of bf16 and adds them in fp32.
#define CAIRN_BF16_PAIRS
inline bool multiplies_bf16_pairs() { return __builtin_cpu_supports("avx512bf16"); }
CAIRN_INLINE Floats fused_pairs(Floats a, Floats b, Floats c) {
  asm("vdpbf16ps %2, %1, %0" : "+v"(c) : "v"(a), "v"(b));
  return c;
}

#elif defined(__AVX2__) && CAIRN_LANES == 8

CAIRN_INLINE Floats fused(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
CAIRN_INLINE Words widen(Shorts x) { return (Words)_mm256_cvtepu16_epi32((__m128i)x); }
CAIRN_INLINE Floats from_half(Shorts x) { return _mm256_cvtph_ps((__m128i)x); }
CAIRN_INLINE Shorts to_half(Floats x) { return (Shorts)_mm256_cvtps_ph(x, 0); }

CAIRN_INLINE Words widen(const std::uint8_t* x) {
  return (Words)_mm256_cvtepu8_epi32(_mm_loadl_epi64((const __m128i*)x));
}

CAIRN_INLINE Floats from_fp4(Words x) {
  return (Floats)((Words)_mm256_permutevar8x32_ps(load(kFp4Values), (__m256i)x) | (x >> 3 << 31));
}

CAIRN_INLINE float sum_of(Floats x) {
  const __m128 four = _mm256_castps256_ps128(x) + _mm256_extractf128_ps(x, 1);
  const __m128 two = four + _mm_movehl_ps(four, four);
  return two[0] + two[1];
}

#elif defined(CAIRN_NEON)

CAIRN_INLINE Floats fused(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
CAIRN_INLINE Words widen(Shorts x) { return vmovl_u16(x); }
CAIRN_INLINE Floats from_half(Shorts x) { return vcvt_f32_f16((float16x4_t)x); }
CAIRN_INLINE Shorts to_half(Floats x) { return (Shorts)vcvt_f16_f32(x); }
CAIRN_INLINE float sum_of(Floats x) { return vaddvq_f32(x); }

CAIRN_INLINE Words widen(const std::uint8_t* x) {
  return widen(vget_low_u16(vmovl_u8(vcreate_u8(read<std::uint32_t>(x)))));
}

CAIRN_INLINE Floats from_fp4(Words x) {
  const Words places = (x & 7) * 0x04040404 + 0x03020100;
  const uint8x16x2_t table = read<uint8x16x2_t>(kFp4Values);
  return (Floats)((Words)vqtbl2q_u8(table, (uint8x16_t)places) | (x >> 3 << 31));
}

#else

CAIRN_INLINE Floats fused(Floats a, Floats b, Floats c) { return a * b + c; }
CAIRN_INLINE Words widen(Shorts x) { return __builtin_convertvector(x, Words); }
CAIRN_INLINE Words widen(const std::uint8_t* x) {
  return __builtin_convertvector(read<Bytes>(x), Words);
}

CAIRN_INLINE Floats from_fp4(Words x) {
  Floats values;
  for (int lane = 0; lane < kLanes; ++lane) values[lane] = kFp4Values[x[lane] & 15];
  return values;
}

CAIRN_INLINE float sum_of(Floats x) {
  for (int half = kLanes / 2; half > 0; half /= 2)
    for (int lane = 0; lane < half; ++lane) x[lane] += x[lane + half];
  return x[0];
}

CAIRN_INLINE Floats from_half(Shorts x) {
  const Words magnitude = widen(x) & 0x7fff, sign = (widen(x) & 0x8000) << 16;
  const Words moved = (magnitude << 13) + (112u << 23);
  const Words tiny = (Words)(__builtin_convertvector((Ints)magnitude, Floats) * 0x1p-24f);
  const Words large = magnitude >= 0x7c00 ? moved | 0x7f800000 : moved;
  return (Floats)(sign | (magnitude < 0x400 ? tiny : large));
}

CAIRN_INLINE Shorts to_half(Floats x) {
  const Words magnitude = (Words)x & 0x7fffffff, sign = ((Words)x >> 16) & 0x8000;
  // Adding one half leaves a subnormal's bits, rounded, at the bottom of the mantissa.
  const Words tiny = (Words)((Floats)magnitude + 0.5f) - (126u << 23);
  const Words normal = (magnitude - (112u << 23) + 0xfff + ((magnitude >> 13) & 1)) >> 13;
  const Words special = magnitude > 0x7f800000 ? Words{} + 0x7e00 : Words{} + 0x7c00;
  const Words large = magnitude >= (143u << 23) ? special : normal;
  return __builtin_convertvector(sign | (magnitude < (113u << 23) ? tiny : large), Shorts);
}

#endif

// One word of a vector in memory, as a factor for every lane.
#ifdef CAIRN_NEON

// NEON's products name a lane, so one load serves four words. The number folds in unrolled loops.
struct Spread {
  Floats words;
  int lane;

  template <class Product>
  CAIRN_INLINE Floats at_lane(Product product) const {
    if (lane == 0) return product(std::integral_constant<int, 0>{});
    if (lane == 1) return product(std::integral_constant<int, 1>{});
    if (lane == 2) return product(std::integral_constant<int, 2>{});
    return product(std::integral_constant<int, 3>{});
  }
};

CAIRN_INLINE Spread spread(const float* words, int number) {
  return {load(words + number / kLanes * kLanes), number % kLanes};
}

CAIRN_INLINE Floats fused(Spread a, Floats b, Floats c) {
  return a.at_lane([&](auto lane) { return vfmaq_laneq_f32(c, b, a.words, lane.value); });
}

#else

using Spread = Floats;

CAIRN_INLINE Spread spread(const float* words, int number) {
  return (Floats)(read<std::uint32_t>(words + number) + Words{});
}

#endif

CAIRN_INLINE Floats load(const Bf16* from) {
#if defined(__AVX2__) && CAIRN_LANES == 8
  // One shuffle in place of a widening and a shift, which would both hold up the products.
  const Words places = (Words)lane_numbers() * 0x02020000 + 0x01008080;
  return (Floats)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(read<__m128i>(from)),
                                     (__m256i)places);
#else
  return (Floats)(widen(read<Shorts>(from)) << 16);
#endif
}

CAIRN_INLINE Floats load(const Half* from) { return from_half(read<Shorts>(from)); }

CAIRN_INLINE void store(Bf16* to, Floats value) {
  const Words bits = (Words)value;
  const Words nearest_even = bits + 0x7fff + ((bits >> 16) & 1);
  const Words upper = value == value ? nearest_even : Words{} + 0x7fc00000;
#if defined(__AVX2__) && CAIRN_LANES == 8
  const __m256i halves =
      _mm256_shuffle_epi8((__m256i)upper, _mm256_set1_epi64x(0x0f0e0b0a07060302));
  const __m128i narrow = _mm256_castsi256_si128(_mm256_permute4x64_epi64(halves, 8));
#else
  const Shorts narrow = __builtin_convertvector(upper >> 16, Shorts);
#endif
  std::memcpy(to, &narrow, sizeof narrow);
}

CAIRN_INLINE void store(Half* to, Floats value) {
  const Shorts narrow = to_half(value);
  std::memcpy(to, &narrow, sizeof narrow);
}

// For the end of a row: these touch at most `left` elements. Missing lanes load as zero.
template <class T>
CAIRN_INLINE Floats load(const T* from, i64 left) {
  if (__builtin_expect(left >= kLanes, 1)) return load(from);
  T padded[kLanes] = {};
  std::memcpy(padded, from, left * sizeof(T));
  return load(padded);
}

template <class T>
CAIRN_INLINE void store(T* to, Floats value, i64 left) {
  if (__builtin_expect(left >= kLanes, 1)) return store(to, value);
  T padded[kLanes];
  store(padded, value);
  std::memcpy(to, padded, left * sizeof(T));
}

template <class T>
void convert(const T* from, float* to, i64 count) {
  for (i64 at = 0; at < count; at += kLanes)
    store(to + at, load(from + at, count - at), count - at);
}

CAIRN_INLINE Floats larger(Floats a, Floats b) { return a > b ? a : b; }

CAIRN_INLINE float max_of(Floats x) {
#pragma GCC unroll 4
  for (int half = kLanes / 2; half > 0; half /= 2) {
    Floats partner;
#pragma GCC unroll 16
    for (int lane = 0; lane < kLanes; ++lane) partner[lane] = x[lane ^ half];
    x = larger(partner, x);
  }
  return x[0];
}

// `exp`, without its bound above.
CAIRN_INLINE Floats exp_of_negative(Floats x) {
  // After this sum, the nearest integer to x / ln 2 sits in the low bits of the mantissa.
  const Floats shifted = fused(x, splat(1.44269504f), splat(0x1.8p23f));
  const Floats twos = shifted - 0x1.8p23f;
  const Floats rest = fused(twos, splat(2.12194440e-4f), fused(twos, splat(-0.693359375f), x));
  Floats series = splat(1.0f / 720);
  for (float term : {1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f})
    series = fused(series, rest, splat(term));
  const Floats power = (Floats)(((Words)shifted + 127) << 23);
  return x < -87.0f ? Floats{} : series * power;
}

// Good to about one part in ten million. It is exactly 0 below -87, and stops growing at 88.
CAIRN_INLINE Floats exp(Floats x) { return exp_of_negative(x > 88.0f ? splat(88.0f) : x); }

CAIRN_INLINE Floats sigmoid(Floats x) { return 1.0f / (1.0f + exp(-x)); }
CAIRN_INLINE Floats tanh(Floats x) { return 2.0f * sigmoid(2.0f * x) - 1.0f; }

CAIRN_INLINE Floats softplus(Floats x) {
  // log(1 + y) is 2 atanh(y / (2 + y)), whose series is short for y up to 1.
  const Floats y = exp(x > 0.0f ? -x : x), z = y / (2.0f + y);
  Floats series = {};
  for (int odd = 15; odd > 0; odd -= 2) series = fused(series, z * z, splat(2.0f / odd));
  return fused(series, z, larger(x, Floats{}));
}

}  // namespace cairn
