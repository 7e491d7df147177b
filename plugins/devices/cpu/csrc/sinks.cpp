// Attention sinks, applied to results that were computed without them.
#include <cmath>

#include "pages.h"

namespace cairn {
namespace {

struct AddSinks {
  Heads out;
  const float* lse;  // [tokens][heads]
  const void* sinks;
  Type type;
  i64 tokens, heads, width;
};

void add_sinks(const AddSinks& a) {
  with_type(a.type, [&](auto element) {
    using T = decltype(element);
    parallel_rows(a.tokens, a.heads * a.width, [&](i64 token) {
      for (i64 head = 0; head < a.heads; ++head) {
        const float sink = load((const T*)a.sinks + head, 1)[0];
        const float share = 1 / (1 + std::exp(sink - a.lse[token * a.heads + head]));
        T* out = a.out.at<T>(token, head);
        for (i64 w = 0; w < a.width; w += kLanes)
          store(out + w, load(out + w) * (std::isnan(share) ? 0.0f : share));
      }
    });
  });
}

}  // namespace

CAIRN_KERNEL(add_sinks, AddSinks)

}  // namespace cairn
