// Truncating and drawing from fp32 logits, without sorting the vocabulary.
#include <cmath>
#include <functional>

#include "runtime.h"

namespace cairn {
namespace {

// The largest logit that is not NaN.
float peak_of(const float* logits, i64 count) {
  Floats peaks = splat(-kInfinity);
  i64 at = 0;
  for (; at + kLanes <= count; at += kLanes) peaks = larger(load(logits + at), peaks);
  float peak = max_of(peaks);
  for (; at < count; ++at) peak = std::max(peak, logits[at]);
  return peak;
}

// Walks down from `peak` through the logits of at least `floor`, adding up weight(token), and
// returns the logit at which the sum reaches goal(total). Only the bin where it does is sorted.
template <class Weight, class Goal>
float cutoff(const float* logits, i64 count, float peak, float floor, Weight weight, Goal goal) {
  constexpr int kBins = 1024;
  const auto bin_of = [&](float logit) { return (int)std::min(kBins - 1.0f, (peak - logit) * 32); };
  double bins[kBins] = {}, total = 0;
  for (i64 token = 0; token < count; ++token)
    if (logits[token] >= floor) bins[bin_of(logits[token])] += weight(token);
  for (double sum : bins) total += sum;

  double missing = goal(total);
  int bin = 0;
  for (; bin < kBins && bins[bin] < missing; ++bin) missing -= bins[bin];
  std::vector<std::pair<float, float>> members;
  for (i64 token = 0; token < count; ++token)
    if (logits[token] >= floor && bin_of(logits[token]) == bin)
      members.emplace_back(logits[token], weight(token));
  std::sort(members.begin(), members.end(), std::greater<>());
  for (const auto& [logit, share] : members)
    if ((missing -= share) <= 0) return logit;
  return members.empty() ? floor : members.back().first;
}

struct Truncate {
  float* logits;
  i64 stride, rows, vocabulary;
  const float* temperature;
  const float* min_p;
  const i64* top_k;
  const float* top_p;
};

void truncate_row(const Truncate& a, i64 row) {
  float* const logits = a.logits + row * a.stride;
  const i64 count = a.vocabulary, top_k = a.top_k[row];
  const float temperature = a.temperature[row], min_p = a.min_p[row], top_p = a.top_p[row];
  if (temperature != 1)
    for (i64 token = 0; token < count; ++token) logits[token] /= temperature;
  if (min_p == 0 && top_k <= 0 && top_p >= 1) return;
  const float peak = peak_of(logits, count);
  if (!std::isfinite(peak)) return;

  float floor = std::max(peak + std::log(min_p), std::numeric_limits<float>::lowest());
  if (top_k > 0 && top_k < count)
    floor =
        cutoff(logits, count, peak, floor, [](i64) { return 1.0f; }, [&](double) { return top_k; });
  if (top_p < 1) {
    static thread_local Scratch scratch;
    float* const shares = scratch.reserve(count);
    for (i64 at = 0; at < count; at += kLanes)
      store(shares + at, exp(load(logits + at, count - at) - peak));
    floor = cutoff(
        logits, count, peak, floor, [&](i64 token) { return shares[token]; },
        [&](double total) { return top_p * total; });
  }
  for (i64 at = 0; at < count; at += kLanes) {
    const Floats value = load(logits + at, count - at);
    store(logits + at, value < floor ? splat(-kInfinity) : value, count - at);
  }
}

void truncate(const Truncate& a) {
  parallel_for(a.rows, [&](i64 row) { truncate_row(a, row); });
}

struct Draw {
  const float* logits;
  i64 stride, rows, vocabulary;
  const i64* keys;  // Null, or [rows][2].
  i64* tokens;
};

CAIRN_INLINE std::uint32_t scramble(std::uint32_t bits) {
  bits = (bits ^ (bits >> 16)) * 0x21f0aaad;
  bits = (bits ^ (bits >> 15)) * 0x735a2d97;
  return bits ^ (bits >> 15);
}

i64 draw_row(const Draw& a, i64 row) {
  const float* const logits = a.logits + row * a.stride;
  const float peak = peak_of(logits, a.vocabulary);
  i64 near = 0;
  while (near + 8 * kLanes <= a.vocabulary && peak_of(logits + near, 8 * kLanes) != peak)
    near += 8 * kLanes;
  const i64 likeliest = std::find(logits + near, logits + a.vocabulary, peak) - logits;
  if (likeliest == a.vocabulary) return 0;  // Every logit is NaN.
  if (!a.keys || a.keys[2 * row] < 0) return likeliest;

  const std::uint32_t first_key = a.keys[2 * row], second_key = a.keys[2 * row + 1];
  const auto bits_of = [&](i64 token) {
    return scramble(scramble(token + first_key) ^ second_key);
  };
  const auto noisy = [&](i64 token) {
    const float uniform = std::min((bits_of(token) + 0.5f) * 0x1p-32f, 1 - 0x1p-24f);
    return logits[token] - std::log(-std::log1p(-uniform));
  };
  i64 chosen = likeliest;
  float best = noisy(likeliest);
  for (i64 token = 0; token < a.vocabulary; ++token) {
    // The noise is below -log(uniform), which the leading zeros bound: few tokens need the logs.
    if (logits[token] + (__builtin_clz(bits_of(token) | 1) + 2) * 0.6932f < best) continue;
    const float score = noisy(token);
    if (score > best || (score == best && token < chosen)) best = score, chosen = token;
  }
  return chosen;
}

void draw(const Draw& a) {
  parallel_for(a.rows, [&](i64 row) { a.tokens[row] = draw_row(a, row); });
}

struct HighestLogits {
  const float* logits;
  i64 stride, rows, vocabulary;
  float* highest;  // NaN if any is.
};

void highest_logits(const HighestLogits& a) {
  parallel_rows(a.rows, a.vocabulary, [&](i64 row) {
    const float* const logits = a.logits + row * a.stride;
    Floats peaks = splat(-kInfinity);
    Ints unordered = {};
    for (i64 at = 0; at < a.vocabulary; at += kLanes) {
      const i64 left = a.vocabulary - at;
      const Floats some = load(logits + at, left);
      peaks = larger(lane_numbers() < (int)std::min<i64>(left, kLanes) ? some : peaks, peaks);
      unordered |= some != some;
    }
    a.highest[row] = max_of(peaks) + sum_of((Floats)unordered);  // All ones are a NaN.
  });
}

struct DrawChecks {
  const float* logits;
  i64 stride, rows, vocabulary;
  const i64* tokens;
  const float* highest;
  float* checks;  // [2][rows]
};

void draw_checks(const DrawChecks& a) {
  for (i64 row = 0; row < a.rows; ++row) {
    a.checks[row] = a.highest[row];
    a.checks[a.rows + row] = a.logits[row * a.stride + bounded(a.tokens[row], a.vocabulary)];
  }
}

}  // namespace

CAIRN_KERNEL(truncate, Truncate)
CAIRN_KERNEL(draw, Draw)
CAIRN_KERNEL(highest_logits, HighestLogits)
CAIRN_KERNEL(draw_checks, DrawChecks)

}  // namespace cairn
