// LoRA: each token's own pair of thin matrices.
#include "runtime.h"

namespace cairn {
namespace {

struct LowRank {
  const void* x;
  i64 x_stride;
  const void* down;           // [slots][rank][inputs]
  const void* up;             // [slots][rank][outputs]
  const std::int32_t* slots;  // Negative for none.
  void* out;
  i64 out_stride;
  Type type;
  i64 tokens, slot_count, rank, inputs, outputs;
};

// Independent sums, to hide the latency of each.
constexpr int kChains = 4;

template <class T>
void add_to_token(const LowRank& a, i64 token) {
  const i64 slot = a.slots[token];
  if (slot < 0 || slot >= a.slot_count) return;
  static thread_local Scratch scratch;
  float* const narrow = scratch.reserve(round_up(a.rank, kChains));
  const T* x = (const T*)a.x + token * a.x_stride;
  const T* down = (const T*)a.down + slot * a.rank * a.inputs;
  for (i64 first = 0; first < a.rank; first += kChains) {
    Floats sums[kChains] = {};
    for (i64 at = 0; at < a.inputs; at += kLanes) {
      const Floats input = load(x + at, a.inputs - at);
      for (int chain = 0; chain < kChains; ++chain) {
        const T* row = down + std::min(first + chain, a.rank - 1) * a.inputs;
        sums[chain] = fused(input, load(row + at, a.inputs - at), sums[chain]);
      }
    }
    for (int chain = 0; chain < kChains; ++chain) narrow[first + chain] = sum_of(sums[chain]);
  }

  const T* up = (const T*)a.up + slot * a.rank * a.outputs;
  T* out = (T*)a.out + token * a.out_stride;
  for (i64 at = 0; at < a.outputs; at += kLanes) {
    const i64 left = a.outputs - at;
    Floats sum = load(out + at, left);
    for (i64 row = 0; row < a.rank; ++row)
      sum = fused(splat(narrow[row]), load(up + row * a.outputs + at, left), sum);
    store(out + at, sum, left);
  }
}

void low_rank(const LowRank& a) {
  if (std::all_of(a.slots, a.slots + a.tokens, [](i64 slot) { return slot < 0; })) return;
  with_type(a.type, [&](auto element) {
    parallel_rows(a.tokens, a.rank * (a.inputs + a.outputs) / kLanes,
                  [&](i64 token) { add_to_token<decltype(element)>(a, token); });
  });
}

}  // namespace

CAIRN_KERNEL(low_rank, LowRank)

}  // namespace cairn
