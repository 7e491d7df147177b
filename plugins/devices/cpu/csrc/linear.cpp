// The uses of packed weights: one matrix, one for each head or expert, and embedding.
#include "products.h"

namespace cairn {
namespace {

struct Linear {
  Product product;
  i64 rows;
};

void linear(const Linear& a) {
  const Part all{0, a.rows, 0, 0};
  multiply_parts(a.product, &all, 1);
}

struct PerHead {
  Product product;
  i64 tokens, heads, x_head_stride, out_head_stride;
};

void per_head(const PerHead& a) {
  std::vector<Part> parts;
  for (i64 head = 0; head < a.heads; ++head)
    parts.push_back({head, a.tokens, head * a.x_head_stride, head * a.out_head_stride});
  multiply_parts(a.product, parts.data(), a.heads);
}

struct GroupedLinear {
  Product product;
  const i64* counts;  // Each matrix has so many consecutive rows.
  i64 matrices, rows;
};

void grouped_linear(const GroupedLinear& a) {
  const std::vector<Part> parts = counted_parts(a.product, a.counts, a.matrices, a.rows);
  multiply_parts(a.product, parts.data(), parts.size());
}

struct Embed {
  const i64* tokens;
  const void* weight;
  Type weight_type;
  void* out;
  Type out_type;
  i64 count, vocabulary, width;
};

void embed(const Embed& a) {
  const i64 depth = round_up(a.width, kDepth);
  with_type(a.weight_type, [&](auto stored) {
    using W = decltype(stored);
    constexpr int kRun = std::is_same_v<W, Bf16> ? 2 : 1;
    parallel_rows(a.count, 16 * a.width, [&](i64 row) {
      // Never read outside the table. A request with such a token is refused before this.
      const i64 token = std::clamp<i64>(a.tokens[row], 0, a.vocabulary - 1);
      const W* values =
          (const W*)a.weight + token / kPanel * kPanel * depth + token % kPanel * kRun;
      for (i64 k = 0; k < a.width; k += kLanes) {
        W gathered[kLanes];
        for (int lane = 0; lane < kLanes; ++lane)
          gathered[lane] = values[(k + lane / kRun * kRun) * kPanel + lane % kRun];
        with_type(a.out_type, [&](auto element) {
          store((decltype(element)*)a.out + row * a.width + k, load(gathered), a.width - k);
        });
      }
    });
  });
}

}  // namespace

CAIRN_KERNEL(linear, Linear)
CAIRN_KERNEL(per_head, PerHead)
CAIRN_KERNEL(grouped_linear, GroupedLinear)
CAIRN_KERNEL(embed, Embed)

}  // namespace cairn
