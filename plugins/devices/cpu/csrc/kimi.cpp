// Kimi K3's activation, and its attention over residual sums. All tensors are contiguous.
#include <cmath>

#include "gating.h"

namespace cairn {
namespace {

struct Situ {
  GatedRows rows;
  double control_limit, value_limit;  // A value limit of 0 is none.
};

void situ(const Situ& a) {
  const auto limited = [](Floats x, float limit) { return limit ? limit * tanh(x / limit) : x; };
  gate_rows(a.rows, [&](Floats control, Floats value) {
    return limited(control, a.control_limit) * sigmoid(control) * limited(value, a.value_limit);
  });
}

struct MixResiduals {
  const void* bank;  // [entries][tokens][width]
  const void* running;
  const void* update;  // Null, or it is added to `running`, which gives `total`.
  const float* probe;
  void* total;
  void* out;
  Type type;
  i64 entries, tokens, width;
  double epsilon;
};

template <class T>
void mix_token(const MixResiduals& a, i64 token) {
  const i64 start = token * a.width;
  for (i64 at = 0; at < a.width && a.update; at += kLanes) {
    const i64 left = a.width - at;
    store(
        (T*)a.total + start + at,
        load((const T*)a.running + start + at, left) + load((const T*)a.update + start + at, left),
        left);
  }
  const auto entry = [&](i64 number) {
    return start + (number < a.entries ? (const T*)a.bank + number * a.tokens * a.width
                                       : (const T*)a.total);
  };
  static thread_local Scratch scratch;
  float* const shares = scratch.reserve(a.entries + 1);
  for (i64 number = 0; number <= a.entries; ++number) {
    Floats squares = {}, score = {};
    for (i64 at = 0; at < a.width; at += kLanes) {
      const Floats x = load(entry(number) + at, a.width - at);
      squares = fused(x, x, squares);
      score = fused(x, load(a.probe + at, a.width - at), score);
    }
    shares[number] = sum_of(score) / std::sqrt(sum_of(squares) / a.width + (float)a.epsilon);
  }
  const float top = *std::max_element(shares, shares + a.entries + 1);
  float mass = 0;
  for (i64 number = 0; number <= a.entries; ++number)
    mass += shares[number] = std::exp(shares[number] - top);
  for (i64 at = 0; at < a.width; at += kLanes) {
    Floats sum = {};
    for (i64 number = 0; number <= a.entries; ++number)
      sum = fused(splat(shares[number]), load(entry(number) + at, a.width - at), sum);
    store((T*)a.out + start + at, sum / mass, a.width - at);
  }
}

void mix_residuals(const MixResiduals& a) {
  with_type(a.type, [&](auto element) {
    parallel_rows(a.tokens, (a.entries + 1) * a.width,
                  [&](i64 token) { mix_token<decltype(element)>(a, token); });
  });
}

}  // namespace

CAIRN_KERNEL(situ, Situ)
CAIRN_KERNEL(mix_residuals, MixResiduals)

}  // namespace cairn
