// Choosing each token's experts, sorting the tokens by expert, and summing the experts' answers.
#include <cmath>
#include <numeric>

#include "runtime.h"

namespace cairn {
namespace {

enum class Scoring : i64 { kSoftmax, kSigmoid, kRootOfSoftplus };

struct Route {
  const float* logits;
  const float* bias;  // May be null.
  float* weights;
  std::int32_t* chosen;
  i64 tokens, experts, top_k, groups, top_groups;
  Scoring scoring;
  i64 given;  // Whether `chosen` is filled already.
  i64 renormalize;
  double scale;
};

// The first of the largest, which it strikes out. Without one, as among NaNs, it is 0.
i64 take_best(float* scores, i64 count) {
  i64 best = 0;
  float top = -kInfinity;
  for (i64 at = 0; at < count; ++at)
    if (scores[at] > top) top = scores[best = at];
  scores[best] = -kInfinity;
  return best;
}

void strike_out_groups(const Route& a, float* ranks, float* merits) {
  const i64 size = a.experts / a.groups;
  for (i64 group = 0; group < a.groups; ++group) {
    float first = -kInfinity, second = -kInfinity;
    for (const float* rank = ranks + group * size; rank < ranks + (group + 1) * size; ++rank) {
      second = std::max(second, std::min(first, *rank));
      first = std::max(first, *rank);
    }
    merits[group] = a.bias && size > 1 ? first + second : first;
  }
  for (i64 kept = 0; kept < a.top_groups; ++kept) take_best(merits, a.groups);
  for (i64 group = 0; group < a.groups; ++group)
    if (merits[group] != -kInfinity) std::fill_n(ranks + group * size, size, -kInfinity);
}

void route_token(const Route& a, i64 token) {
  static thread_local Scratch scratch;
  float* const scores = scratch.reserve(2 * a.experts + a.groups);
  float* const ranks = scores + a.experts;
  const float* logits = a.logits + token * a.experts;
  const float top = *std::max_element(logits, logits + a.experts);
  for (i64 at = 0; at < a.experts; at += kLanes) {
    const Floats logit = load(logits + at, a.experts - at);
    const Floats score = a.scoring == Scoring::kSoftmax   ? exp(logit - top)
                         : a.scoring == Scoring::kSigmoid ? sigmoid(logit)
                                                          : softplus(logit);
    store(scores + at, score, a.experts - at);
  }
  for (i64 at = 0; at < a.experts && a.scoring == Scoring::kRootOfSoftplus; ++at)
    scores[at] = std::sqrt(scores[at]);
  const float mass =
      a.scoring == Scoring::kSoftmax ? std::accumulate(scores, scores + a.experts, 0.0f) : 1;
  for (i64 at = 0; at < a.experts; ++at)
    ranks[at] = (scores[at] /= mass) + (a.bias ? a.bias[at] : 0);
  if (a.top_groups < a.groups) strike_out_groups(a, ranks, ranks + a.experts);

  float* const weights = a.weights + token * a.top_k;
  std::int32_t* const chosen = a.chosen + token * a.top_k;
  for (i64 k = 0; k < a.top_k; ++k) {
    if (!a.given) chosen[k] = take_best(ranks, a.experts);
    weights[k] = scores[bounded(chosen[k], a.experts)];
  }
  const float total = a.renormalize ? std::accumulate(weights, weights + a.top_k, 1e-20f) : 1;
  for (i64 k = 0; k < a.top_k; ++k) weights[k] = weights[k] / total * (float)a.scale;
}

void route(const Route& a) {
  parallel_rows(a.tokens, 8 * a.experts * a.top_k, [&](i64 token) { route_token(a, token); });
}

struct Dispatch {
  const char* x;
  i64 row_bytes;
  const std::int32_t* chosen;
  char* rows;
  std::int32_t* places;
  i64* counts;
  i64 tokens, top_k, experts;
};

void dispatch(const Dispatch& a) {
  const i64 choices = a.tokens * a.top_k;
  const auto expert = [&](i64 at) { return bounded(a.chosen[at], a.experts); };
  std::fill_n(a.counts, a.experts, 0);
  for (i64 at = 0; at < choices; ++at) a.places[at] = a.counts[expert(at)]++;
  std::vector<i64> starts(a.experts);
  std::exclusive_scan(a.counts, a.counts + a.experts, starts.begin(), i64{0});
  parallel_rows(choices, a.row_bytes / 8, [&](i64 at) {
    a.places[at] += starts[expert(at)];
    std::memcpy(a.rows + a.places[at] * a.row_bytes, a.x + at / a.top_k * a.row_bytes, a.row_bytes);
  });
}

struct Combine {
  const void* rows;
  const std::int32_t* places;
  const float* weights;
  const void* shared;  // May be null.
  void* out;
  Type type;
  i64 tokens, top_k, row_count, width;
};

void combine(const Combine& a) {
  with_type(a.type, [&](auto element) {
    using T = decltype(element);
    parallel_rows(a.tokens, a.top_k * a.width / 4, [&](i64 token) {
      // Found once, so that the loop over the width has no bounds to check.
      static thread_local std::vector<const T*> found;
      found.resize(a.top_k);
      const T** const answers = found.data();
      const float* const weights = a.weights + token * a.top_k;
      for (i64 k = 0; k < a.top_k; ++k)
        answers[k] =
            (const T*)a.rows + bounded(a.places[token * a.top_k + k], a.row_count) * a.width;
      for (i64 at = 0; at < a.width; at += kLanes) {
        const i64 left = a.width - at;
        Floats sum = a.shared ? load((const T*)a.shared + token * a.width + at, left) : Floats{};
        for (i64 k = 0; k < a.top_k; ++k)
          sum = fused(splat(weights[k]), load(answers[k] + at, left), sum);
        store((T*)a.out + token * a.width + at, sum, left);
      }
    });
  });
}

}  // namespace

CAIRN_KERNEL(route, Route)
CAIRN_KERNEL(dispatch, Dispatch)
CAIRN_KERNEL(combine, Combine)

}  // namespace cairn
