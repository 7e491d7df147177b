// Storing entries, and attention over those that each token gathers.
#include "entries.h"
#include "latent_strip.h"

namespace cairn {
namespace {

struct StoreEntries {
  Entries cache;
  const char* x;
  i64 x_stride, element_bytes;
  const std::int32_t* slots;
  i64 tokens;
};

void store_entries(const StoreEntries& a) {
  const Entries& cache = a.cache;
  if (!cache.width) return;
  parallel_rows(a.tokens, cache.width / 4, [&](i64 token) {
    const i64 slot = a.slots[token], place = slot / cache.rate;
    if (slot < 0 || slot % cache.rate != cache.rate - 1) return;
    if (place >= cache.blocks.count * cache.per_block) return;
    const i64 offset =
        place / cache.per_block * cache.block_stride + place % cache.per_block * cache.entry_stride;
    std::memcpy((char*)cache.data + offset * a.element_bytes,
                a.x + token * a.x_stride * a.element_bytes, cache.width * a.element_bytes);
  });
}

struct Source {
  EntryCache cache;            // Without data in its keys, there is no such source.
  const std::int32_t* chosen;  // Null, or [tokens][most].
  i64 most;                    // Without `chosen` it is a window, and 0 is none.
};

struct SparseAttention {
  Source sources[2];
  Heads query, rotary, out;
  const float* sinks;  // May be null.
  Type type;
  i64 tokens, heads, turned;
  double scale;
  float* lse;  // Null, or [tokens][heads].
};

constexpr float kNoLse = -1e30f;  // Of a token that sees nothing.

using Vector = EntryCache::Place;

template <class T>
void collect(const Source& source, i64 token, std::vector<Vector>& vectors) {
  const auto add = [&](i64 number) { vectors.push_back(source.cache.at<T>(token, number)); };
  const i64 visible = source.cache.keys.visible(token);
  if (source.chosen) {
    for (i64 at = token * source.most; at < (token + 1) * source.most; ++at)
      if (source.chosen[at] >= 0 && source.chosen[at] < visible) add(source.chosen[at]);
  } else {
    for (i64 at = source.most ? std::max<i64>(0, visible - source.most) : 0; at < visible; ++at)
      add(at);
  }
}

template <class T>
void attend(const SparseAttention& a, i64 token, i64 first_head) {
  static thread_local std::vector<Vector> kept;
  std::vector<Vector>& vectors = kept;
  vectors.clear();
  for (const Source& source : a.sources)
    if (source.cache.keys.data) collect<T>(source, token, vectors);

  const i64 width = a.sources[0].cache.form.width, total = vectors.size();
  const i64 heads = std::min<i64>(kStrip, a.heads - first_head);
  LatentStrip<true> strip(width, a.turned);
  for (i64 query = 0, head = first_head; query < heads; ++query, ++head) {
    const T* turned = a.turned ? a.rotary.at<T>(token, head) : nullptr;
    strip.set_query<T>(query, a.query.at<T>(token, head), turned, a.scale);
    strip.last_seen[query] = total - 1;
    if (a.sinks) strip.set_sink(query, a.sinks[head]);
  }
  for (i64 first = 0; first < total; first += kStrip) {
    const i64 count = std::min<i64>(kStrip, total - first);
    for (i64 key = 0; key < count; ++key) {
      const Vector& each = vectors[first + key];
      each.form->decode<T>(each.own, each.beside, strip.latents + key * width,
                           strip.rotary + key * a.turned);
    }
    strip.take(first, count, [&](i64 w) {
      if (w % (64 / sizeof(T))) return;
      for (i64 key = first + kStrip; key < std::min(first + 2 * kStrip, total); ++key) {
        const bool is_floats = vectors[key].form->layout == EntryForm::kFloats;
        __builtin_prefetch(vectors[key].own + (is_floats ? w * sizeof(T) : w), 0, 2);
        if (is_floats && w < a.turned)
          __builtin_prefetch(vectors[key].beside + w * sizeof(T), 0, 2);
      }
    });
  }
  for (i64 query = 0; query < heads; ++query) {
    const float lse = strip.finish(query, a.out.at<T>(token, first_head + query));
    if (a.lse) a.lse[token * a.heads + first_head + query] = std::max(lse, kNoLse);
  }
}

void sparse_attention(const SparseAttention& a) {
  const i64 strips = divide_up(a.heads, kStrip);
  with_type(a.type, [&](auto element) {
    parallel_for(a.tokens * strips,
                 [&](i64 i) { attend<decltype(element)>(a, i / strips, i % strips * kStrip); });
  });
}

}  // namespace

CAIRN_KERNEL(store_entries, StoreEntries)
CAIRN_KERNEL(sparse_attention, SparseAttention)

}  // namespace cairn
