// Weights in groups, times float inputs. A seed is minus the sum of its run, for the zero points.
#include "groups.h"

namespace cairn {
namespace {

constexpr float kNibbleValues[] = {0, 1, 2, 3, 4, 5, 6, 7, -8, -7, -6, -5, -4, -3, -2, -1};

template <Codes Kind>
struct Singles {
  static constexpr int kBits = Kind == Codes::kBytes ? 8 : 4, kInputs = 1, kSteps = 32 / kBits;
  static constexpr i64 kLongestRun = std::numeric_limits<i64>::max();
  static constexpr bool kTakesZeros = Kind != Codes::kFp4;

  static CAIRN_INLINE Floats weights_at(Words codes, int step) {
    if constexpr (Kind == Codes::kFp4) return from_fp4(codes >> 4 * step);
#if defined(__AVX512F__) && CAIRN_LANES == 16
    if constexpr (Kind == Codes::kNibbles)
      return _mm512_permutexvar_ps((__m512i)(codes >> 4 * step), load(kNibbleValues));
#endif
    const Ints code = (Ints)(codes << (32 - kBits - kBits * step)) >> (32 - kBits);
    return __builtin_convertvector(code, Floats);
  }

  static CAIRN_INLINE Floats add_product(Spread input, Floats weights, Floats sum) {
    return fused(input, weights, sum);
  }

  static CAIRN_INLINE Floats start(Floats seed, Floats zeros) {
    return kTakesZeros ? seed * zeros : Floats{};
  }

  static CAIRN_INLINE Floats finish(Floats sum) { return sum; }

  static void pack_turn(const float* inputs, float* to) { std::memcpy(to, inputs, 4 * kTurn); }
};

#ifdef CAIRN_BF16_PAIRS

// The values of the nibbles as bf16. They come twice, as the look-up reads a bit of the next one.
struct PairTable {
  explicit PairTable(const float* values) {
    for (int at = 0; at < 32; ++at) bits[at] = read<std::uint32_t>(values + at % 16) >> 16;
  }
  alignas(64) std::uint16_t bits[32];
};
const PairTable kFp4Pairs(kFp4Values), kNibblePairs(kNibbleValues);

// For bf16 inputs. That type holds every code, and a step takes one from each half of a word.
template <Codes Kind>
struct Pairs : Singles<Kind> {
  static constexpr int kInputs = 2, kSteps = Singles<Kind>::kSteps / 2;

  static CAIRN_INLINE Floats weights_at(Words codes, int step) {
    if constexpr (Kind == Codes::kBytes) {
      const Words low = (Words)Singles<Kind>::weights_at(codes, step);
      return (Floats)(low >> 16 | (Words)Singles<Kind>::weights_at(codes, step + kSteps));
    }
    const auto table = read<__m512i>(Kind == Codes::kFp4 ? &kFp4Pairs : &kNibblePairs);
    return (Floats)_mm512_permutexvar_epi16((__m512i)(codes >> 4 * step), table);
  }

  static CAIRN_INLINE Floats add_product(Spread input, Floats weights, Floats sum) {
    return fused_pairs(input, weights, sum);
  }

  static void pack_turn(const float* inputs, float* to) {
    // The upper halves of the floats, in the order of the steps.
    typedef std::uint16_t Halves __attribute__((vector_size(64)));
    Halves places = {};
#pragma GCC unroll 16
    for (int at = 0; at < 2 * kTurn; ++at)
      places[at] = 2 * (at / 2 / kSteps * 2 * kSteps + at / 2 % kSteps + at % 2 * kSteps) + 1;
    const __m512i pairs = _mm512_permutexvar_epi16((__m512i)places, read<__m512i>(inputs));
    std::memcpy(to, &pairs, 4 * kTurn);
  }
};

#endif

template <class Arithmetic>
struct FloatInputs : GroupFormat<Arithmetic> {
  struct Note {};

  explicit FloatInputs(const GroupProduct& a)
      : GroupFormat<Arithmetic>(a.grouping, a.product.depth), order(a.order), inputs(a.inputs) {}

  template <class T>
  Note pack_row(const T* x, Place place) const {
    static thread_local Scratch scratch;
    const i64 width = this->width, padded = this->padded, run = this->run;
    float* const row = scratch.reserve(padded + (order ? inputs : 0));
    convert(x, order ? row + padded : row, inputs);
    for (i64 k = 0; k < width && order; ++k)
      row[k] = row[padded + bounded(order[place.matrix * width + k], inputs)];
    std::fill(row + width, row + padded, 0);
    for (i64 turn = 0; turn < this->turns; ++turn)
      Arithmetic::pack_turn(row + turn * this->kTurnInputs, place.at<kTurn>(turn * kTurn));
    for (i64 start = 0, number = 0; start < padded; start += run, ++number) {
      Floats sum = {};
      if (this->grouping.has_zeros)
        for (i64 k = start; k < std::min(padded, start + run); k += kLanes) sum -= load(row + k);
      *this->seed_of(place, number) = sum_of(sum);
    }
    return {};
  }

  auto finisher(i64, i64) const {
    return [](Floats sum, Note) { return sum; };
  }

  const std::int32_t* const order;
  const i64 inputs;
};

template <Codes Kind>
void multiply_codes(const GroupProduct& a, const Part* parts, i64 count) {
#ifdef CAIRN_BF16_PAIRS
  if (a.product.x_type == Type::kBf16 && multiplies_bf16_pairs())
    return Multiplier(a.product, FloatInputs<Pairs<Kind>>(a), parts, count).run();
#endif
  Multiplier(a.product, FloatInputs<Singles<Kind>>(a), parts, count).run();
}

}  // namespace

void multiply_by_floats(const GroupProduct& a, const Part* parts, i64 count) {
  if (a.grouping.codes == Codes::kFp4) return multiply_codes<Codes::kFp4>(a, parts, count);
  if (a.grouping.codes == Codes::kBytes) return multiply_codes<Codes::kBytes>(a, parts, count);
  multiply_codes<Codes::kNibbles>(a, parts, count);
}

}  // namespace cairn
