// Paged attention, for decode and prefill alike.
//
// Softmax is computed online, over chunks of keys that start at multiples of kChunk, and afresh for
// each span of kSpan. The spans are merged in order, whether or not one thread did them all. A
// query's result therefore does not depend on the queries that it is computed with.
#include <cmath>

#include "codes.h"
#include "pages.h"

namespace cairn {
namespace {

constexpr int kRows = kLanes == 4 ? kTileRows / 2 : kTileRows;
constexpr i64 kChunk = 128, kSpan = 8 * kChunk;
// Query heads per task: all of them use each chunk while it is in cache.
constexpr i64 kQueriesPerTask = 48;
// With fewer tasks than this, threads could be left idle, so the spans are shared out too.
constexpr i64 kEnoughTasks = 32;

struct CacheWrite {
  Pages pages;
  Heads key, value;
  const std::int32_t* slots;
  i64 tokens, blocks;
};

void cache_write(const CacheWrite& a) {
  const Pages& pages = a.pages;
  with_type(pages.type, [&](auto element) {
    using T = decltype(element);
    parallel_rows(a.tokens, 2 * pages.heads * pages.key_width, [&](i64 token) {
      if (a.slots[token] < 0 || a.slots[token] >= a.blocks * kBlock) return;
      const i64 block = a.slots[token] / kBlock, offset = a.slots[token] % kBlock;
      for (i64 head = 0; head < pages.heads; ++head) {
        const T* key = a.key.at<T>(token, head);
        T* keys = (T*)pages.keys + block * pages.key_block_stride + head * pages.key_width * kBlock;
        for (i64 w = 0; w < pages.key_width; ++w) keys[w * kBlock + offset] = key[w];
        T* values = (T*)pages.values + block * pages.value_block_stride;
        std::copy_n(a.value.at<T>(token, head), pages.value_width,
                    values + (head * kBlock + offset) * pages.value_width);
      }
    });
  });
}

struct Attention {
  Pages pages;
  Heads query, out;
  PagedRows rows;
  i64 group;   // `group` query heads share each head of the cache.
  i64 window;  // 0 for none.
  double scale, soft_cap;
  i64 causal;  // Or else each query sees as far ahead as back.
  float* lse;  // Null, or [tokens][heads] for the log of each softmax's denominator.
  const float* slopes;  // Null, or ALiBi's for each query head.
  i64 local_chunk;      // 0, or the length of the runs of positions within which a query stays.
  HeadScales key_scales, value_scales;

  bool is_int8() const { return key_scales.by_token || key_scales.by_channel; }
};

// Consecutive tokens of one row, for one head of the cache.
struct Task {
  i64 row, head, first_token, tokens;
};

// The softmax of a task's queries over some of their keys, before it is divided by its mass.
struct Partial {
  Partial(float* memory, i64 queries, i64 width)
      : sums(memory), peaks(sums + queries * width), masses(peaks + queries) {}

  static i64 size(i64 queries, i64 width) { return round_up(queries * (width + 2), 16); }

  float *sums, *peaks, *masses;
};

// The cache holds `Stored`: T or Code. Scales are applied to queries, scores, weights and results,
// so no key or value is ever expanded.
template <class T, class Stored>
class Attender {
 public:
  Attender(const Attention& a, const Task& task)
      : a_(a),
        pages_(a.pages),
        task_(task),
        count_(task.tokens * a.group),
        blocks_(a.rows.blocks.numbers + task.row * a.rows.blocks.stride),
        block_count_(a.rows.blocks.count),
        length_(a.rows.length(task.row)),
        first_position_(length_ - (a.rows.starts[task.row + 1] - task.first_token)) {
    static thread_local Scratch scratch;
    scores_ = scratch.reserve(kRows * kChunk + count_ * (pages_.key_width + 1) +
                              2 * partial_size());
    queries_ = scores_ + kRows * kChunk;
    own_partials_ = queries_ + count_ * pages_.key_width;
    shifts_ = own_partials_ + 2 * partial_size();
  }

  i64 partial_size() const { return Partial::size(count_, pages_.value_width); }

  i64 spans() const {
    const bool sees_nothing = position(count_ - 1) < 0;
    return sees_nothing ? 0 : position(count_ - 1) / kSpan - oldest(0) / kSpan + 1;
  }

  // Puts a Partial at `memory`, for one of the spans.
  void attend_span(i64 span, float* memory) {
    for (i64 query = 0; query < count_; ++query) {
      const T* from = head_of(a_.query, query);
      Floats shift = {};
      for (i64 w = 0; w < pages_.key_width; w += kLanes) {
        Floats some = load(from + w) * (float)a_.scale;
        if (kIsInt8 && a_.key_scales.by_channel) {
          const i64 channel = task_.head * pages_.key_width + w;
          some *= load(a_.key_scales.by_channel + channel);
          shift -= some * a_.key_scales.offsets_at(channel);
        }
        store(queries_ + query * pages_.key_width + w, some);
      }
      if constexpr (kIsInt8) shifts_[query] = sum_of(shift);
    }
    const Partial partial = empty(memory);
    const i64 start = (oldest(0) / kSpan + span) * kSpan;
    const i64 stop = std::min(start + kSpan, position(count_ - 1) + 1);
    for (i64 chunk = std::max(start, oldest(0) / kChunk * kChunk); chunk < stop; chunk += kChunk)
      for (i64 first = 0; first < count_; first += kRows)
        with_count<kRows>(std::min<i64>(kRows, count_ - first),
                          [&](auto rows) { attend<rows>(partial, first, chunk); });
  }

  // `done` is null, or has the Partial of each span.
  void run(float* done) {
    const Partial whole = empty(own_partials_);
    for (i64 span = 0; span < spans(); ++span) {
      float* memory = done ? done + span * partial_size() : own_partials_ + partial_size();
      if (!done) attend_span(span, memory);
      merge(whole, Partial(memory, count_, pages_.value_width));
    }
    for (i64 query = 0; query < count_; ++query) {
      const float inverse = spans() ? 1 / whole.masses[query] : 0;
      T* out = head_of(a_.out, query);
      for (i64 w = 0; w < pages_.value_width; w += kLanes) {
        Floats mean = load(whole.sums + query * pages_.value_width + w) * inverse;
        if (kIsInt8 && a_.value_scales.by_channel && spans()) {
          const i64 channel = task_.head * pages_.value_width + w;
          mean -= a_.value_scales.offsets_at(channel);
          mean *= load(a_.value_scales.by_channel + channel);
        }
        store(out + w, mean);
      }
      if (a_.lse)
        a_.lse[((task_.first_token + query / a_.group) * pages_.heads + task_.head) * a_.group +
               query % a_.group] = whole.peaks[query] + std::log(whole.masses[query]);
    }
  }

 private:
  static constexpr bool kIsInt8 = std::is_same_v<Stored, Code>;

  // The last key that a query sees.
  i64 position(i64 query) const {
    const i64 own = first_position_ + query / a_.group;
    return a_.causal ? own : a_.window ? std::min(own + a_.window, length_) - 1 : length_ - 1;
  }

  i64 oldest(i64 query) const {
    const i64 last = std::max<i64>(0, first_position_ + query / a_.group);
    const i64 first = a_.local_chunk ? last - last % a_.local_chunk : 0;
    return a_.window ? std::max(first, last + 1 - a_.window) : first;
  }

  T* head_of(const Heads& heads, i64 query) const {
    return heads.at<T>(task_.first_token + query / a_.group,
                       task_.head * a_.group + query % a_.group);
  }

  i64 block_of(i64 key) const {
    return bounded(blocks_[(std::uint64_t)key / kBlock], block_count_);
  }

  const Stored* keys_at(i64 key) const {
    return (const Stored*)pages_.keys + block_of(key) * pages_.key_block_stride +
           task_.head * pages_.key_width * kBlock;
  }

  const Stored* values_at(i64 key) const {
    return (const Stored*)pages_.values + block_of(key) * pages_.value_block_stride +
           (task_.head * kBlock + key % kBlock) * pages_.value_width;
  }

  // Multiplies `Rows` queries' numbers for the block of `key` by its tokens' scales.
  template <int Rows>
  void scale_by_token(const HeadScales& scales, i64 key, float* numbers) const {
    const float* own = scales.by_token + block_of(key) * scales.block_stride + task_.head * kBlock;
    for (int row = 0; row < Rows; ++row)
      for (int at = 0; at < kBlock; at += kLanes)
        store(numbers + row * kChunk + at, load(numbers + row * kChunk + at) * load(own + at));
  }

  Partial empty(float* memory) const {
    const Partial partial(memory, count_, pages_.value_width);
    std::fill_n(partial.sums, count_ * pages_.value_width, 0.0f);
    // Finite, so that a chunk that is all masked for a query subtracts no infinities.
    std::fill_n(partial.peaks, count_, std::numeric_limits<float>::lowest());
    std::fill_n(partial.masses, count_, 0.0f);
    return partial;
  }

  void merge(const Partial& whole, const Partial& part) const {
    for (i64 query = 0; query < count_; ++query) {
      const float top = std::max(whole.peaks[query], part.peaks[query]);
      const Floats fade = exp(splat(whole.peaks[query] - top));
      const Floats share = exp(splat(part.peaks[query] - top));
      for (i64 at = query * pages_.value_width; at < (query + 1) * pages_.value_width; at += kLanes)
        store(whole.sums + at, fused(load(whole.sums + at), fade, load(part.sums + at) * share));
      whole.masses[query] = fused(splat(whole.masses[query]), fade, part.masses[query] * share)[0];
      whole.peaks[query] = top;
    }
  }

  // Takes the keys of one chunk into account, for `Rows` queries from `first` on.
  template <int Rows>
  __attribute__((noinline)) void attend(const Partial& partial, i64 first, i64 chunk) {
    const i64 from = std::max(chunk, oldest(first));
    const i64 to = std::min(chunk + kChunk, position(first + Rows - 1) + 1);
    if (from >= to) return;
    const i64 base = from / kBlock * kBlock, last = position(count_ - 1);
    const i64 key_width = pages_.key_width, value_width = pages_.value_width;

    for (i64 key = base; key < to; key += kBlock) {
      Floats sum[Rows][kVectors] = {};
      if constexpr (kIsInt8)
        start_sums(sum, [&](int row, int) { return splat(shifts_[first + row]); });
      // Each product fetches the other's next blocks, which the hardware cannot foresee.
      accumulate(sum, queries_ + first * key_width, key_width, keys_at(key), kBlock, key_width, 1,
                 values_at(key));
      store_sums(sum, scores_ + key - base, kChunk);
      if (kIsInt8 && a_.key_scales.by_token)
        scale_by_token<Rows>(a_.key_scales, key, scores_ + key - base);
    }

    float fade[Rows];
    for (int row = 0; row < Rows; ++row)
      fade[row] = weigh(partial, first + row, scores_ + row * kChunk, base, to);
    for (i64 key = base; kIsInt8 && a_.value_scales.by_token && key < to; key += kBlock)
      scale_by_token<Rows>(a_.value_scales, key, scores_ + key - base);

    for (i64 w = 0; w < value_width; w += kBlock) {
      float* sums = partial.sums + first * value_width + w;
      Floats sum[Rows][kVectors];
      start_sums(sum, [&](int row, int v) {
        return load(sums + row * value_width + v * kLanes) * fade[row];
      });
      // Exactly `from` to `to`: a stale value could be NaN, which a weight of zero does not hide.
      for (i64 key = from, stop; key < to; key = stop) {
        stop = std::min(to, round_up(key + 1, kBlock));
        accumulate(sum, scores_ + key - base, kChunk, values_at(key) + w, value_width, stop - key,
                   1, keys_at(std::min(key + kChunk, last)) + w * kBlock);
      }
      store_sums(sum, sums, value_width);
    }
  }

  // Turns a query's scores for the keys `base` to `to` into weights.
  // Returns the factor by which its earlier sums shrink.
  float weigh(const Partial& partial, i64 query, float* scores, i64 base, i64 to) {
    const std::int32_t low = oldest(query) - base, high = position(query) - base;
    const float cap = a_.soft_cap;
    const float slope = a_.slopes ? a_.slopes[task_.head * a_.group + query % a_.group] : 0;
    const bool is_plain = cap == 0 && slope == 0 && low <= 0;
    Floats peak = splat(partial.peaks[query]);
    std::int32_t at = 0;
    // Most keys need no cap, slope or mask.
    for (const i64 plain = is_plain ? std::min<i64>(to - base, high + 1) : 0;
         at + 2 * kLanes <= plain; at += 2 * kLanes)
      peak = larger(larger(load(scores + at), load(scores + at + kLanes)), peak);
    for (; at < to - base; at += kLanes) {
      Floats score = load(scores + at);
      if (cap != 0) score = cap * tanh(score * (1 / cap));
      const Ints key = lane_numbers() + at;
      if (slope != 0) score -= slope * __builtin_convertvector(high - key, Floats);
      score = (key >= low) & (key <= high) ? score : splat(-kInfinity);
      store(scores + at, score);
      peak = larger(score, peak);
    }
    const float top = max_of(peak);
    Floats mass = {};
#pragma GCC unroll 2
    for (at = 0; at < to - base; at += kLanes) {
      const Floats weight = exp(load(scores + at) - top);
      store(scores + at, weight);
      mass += weight;
    }
    const float fade = exp(splat(partial.peaks[query] - top))[0];
    partial.peaks[query] = top;
    partial.masses[query] = partial.masses[query] * fade + sum_of(mass);
    return fade;
  }

  const Attention& a_;
  const Pages& pages_;
  const Task task_;
  const i64 count_;
  const std::int32_t* const blocks_;
  const i64 block_count_, length_, first_position_;
  float *scores_, *queries_, *own_partials_;
  float* shifts_;  // What the keys' offsets add to each of a query's scores.
};

template <class Worker>
void attend_all(const Attention& a, const std::vector<Task>& tasks) {
  const i64 count = tasks.size();
  // Where each task's spans start among all, if they are shared out.
  i64 starts[kEnoughTasks + 1] = {}, size = 0;
  bool shared = false;
  for (i64 i = 0; i < count && count < kEnoughTasks; ++i) {
    const Worker attender(a, tasks[i]);
    starts[i + 1] = starts[i] + attender.spans();
    size = std::max(size, attender.partial_size());
    shared = shared || attender.spans() > 1;
  }
  if (!shared) return parallel_for(count, [&](i64 i) { Worker(a, tasks[i]).run(nullptr); });

  static thread_local Scratch scratch;
  float* const partials = scratch.reserve(starts[count] * size);
  parallel_for(starts[count], [&](i64 number) {
    const i64 i = std::upper_bound(starts, starts + count, number) - starts - 1;
    const i64 span = number - starts[i];
    Worker attender(a, tasks[i]);
    attender.attend_span(span, partials + starts[i] * size + span * attender.partial_size());
  });
  parallel_for(count, [&](i64 i) { Worker(a, tasks[i]).run(partials + starts[i] * size); });
}

void attention(const Attention& a) {
  static thread_local std::vector<Task> planned;
  std::vector<Task>& tasks = planned;  // The helpers must see this thread's list.
  tasks.clear();
  const i64 step = std::max<i64>(1, kQueriesPerTask / a.group);
  for (i64 row = 0, live = a.rows.live(); row < live; ++row) {
    const i64 stop = a.rows.stop(row);
    for (i64 head = 0; head < a.pages.heads; ++head)
      for (i64 token = a.rows.starts[row]; token < stop; token += step)
        tasks.push_back({row, head, token, std::min(step, stop - token)});
  }
  with_type(a.pages.type, [&](auto element) {
    using T = decltype(element);
    a.is_int8() ? attend_all<Attender<T, Code>>(a, tasks) : attend_all<Attender<T, T>>(a, tasks);
  });
}

}  // namespace

CAIRN_KERNEL(cache_write, CacheWrite)
CAIRN_KERNEL(attention, Attention)

}  // namespace cairn
