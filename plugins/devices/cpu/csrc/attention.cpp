// Paged attention, for decode and prefill alike.
//
// Softmax is computed online, over chunks of keys that start at multiples of kChunk, and afresh for
// each span of kSpan. The spans are merged in order, whether or not one thread did them all. A
// query's result therefore does not depend on the queries that it is computed with.
#include <cmath>

#include "codes.h"
#include "operands.h"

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
  i64 next_row = row, next_head = head;  // Of the task that its thread will probably do next.
};

// The softmax of a task's queries over some of their keys, before it is divided by its mass.
struct Partial {
  Partial(float* memory, i64 queries, i64 width)
      : sums(memory), peaks(sums + queries * width), masses(peaks + queries) {}

  static i64 size(i64 queries, i64 width) { return round_up(queries * (width + 2), 16); }

  float *sums, *peaks, *masses;
};

// The keys that a query sees, and what is added to their scores.
struct Sight {
  std::int32_t oldest, newest;
  float slope;
  float shift;  // From the keys' offsets.
};

// The cache holds T or Code. Scales are applied to queries, scores, weights and results, so no key
// or value is ever expanded.
template <class T, class Operands>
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
    scores_ = scratch.reserve(kRows * kChunk + count_ * (pages_.key_width + 4) +
                              2 * partial_size());
    queries_ = scores_ + kRows * kChunk;
    own_partials_ = queries_ + count_ * pages_.key_width;
    sights_ = (Sight*)(own_partials_ + 2 * partial_size());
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
        Floats some = load(from + w);
        if (kPerWord == 1) some *= (float)a_.scale;  // A pair would be rounded after it.
        if (kIsInt8 && a_.key_scales.by_channel) {
          const i64 channel = task_.head * pages_.key_width + w;
          some *= load(a_.key_scales.by_channel + channel);
          shift -= some * a_.key_scales.offsets_at(channel);
        }
        Operands::put(query_at(query, w), w % kBlock, some);
      }
      const float slope = a_.slopes ? a_.slopes[task_.head * a_.group + query % a_.group] : 0;
      sights_[query] = {(std::int32_t)oldest(query), (std::int32_t)position(query), slope,
                        kIsInt8 ? sum_of(shift) : 0};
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
  using Stored = typename Operands::Stored;
  static constexpr int kPerWord = Operands::kPerWord;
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

  // The words of the strip that holds a channel. They are [strip][query][word].
  float* query_at(i64 query, i64 channel) const {
    return queries_ + (channel / kBlock * count_ + query) * (kBlock / kPerWord);
  }

  i64 block_of(i64 key) const {
    return bounded(blocks_[(std::uint64_t)key / kBlock], block_count_);
  }

  const Stored* keys_at(i64 key) const {
    return (const Stored*)pages_.keys + block_of(key) * pages_.key_block_stride +
           task_.head * pages_.key_width * kBlock;
  }

  // Those that will be needed a chunk after `key`.
  const Stored* keys_after(i64 key) const {
    if (key + kChunk <= sights_[count_ - 1].newest) return keys_at(key + kChunk);
    const BlockTable& table = a_.rows.blocks;
    const i64 block = table.at(task_.next_row, std::min(key % kChunk / kBlock, table.columns - 1));
    return (const Stored*)pages_.keys + block * pages_.key_block_stride +
           task_.next_head * pages_.key_width * kBlock;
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
    const i64 from = std::max<i64>(chunk, sights_[first].oldest);
    const i64 to = std::min<i64>(chunk + kChunk, sights_[first + Rows - 1].newest + 1);
    if (from >= to) return;
    // A wider tile loads less for each product, and keeps a few rows from waiting for their sums.
    constexpr int kFit = 2 * kTileRows / (Rows * kVectors), kStrips = kFit > 3 ? 4 : 1 + (kFit > 1);
    const i64 base = from / (kStrips * kBlock) * (kStrips * kBlock);

    for (i64 key = base; key < to; key += kStrips * kBlock)
      score<Rows, kStrips>(first, key, from, to, scores_ + key - base);
    const auto scale_each = [&](const HeadScales& scales) {
      for (i64 key = from / kBlock * kBlock; kIsInt8 && scales.by_token && key < to; key += kBlock)
        scale_by_token<Rows>(scales, key, scores_ + key - base);
    };
    scale_each(a_.key_scales);
    float fade[round_up(Rows, kLanes)] = {};
    weigh(partial, first, Rows, base, to, fade);
    scale_each(a_.value_scales);

    float* const sums = partial.sums + first * pages_.value_width;
    i64 w = 0;
    for (; w + kStrips * kBlock <= pages_.value_width; w += kStrips * kBlock)
      blend<Rows, kStrips>(sums, fade, w, base, from, to);
    for (; kStrips > 1 && w < pages_.value_width; w += kBlock)
      blend<Rows, 1>(sums, fade, w, base, from, to);
  }

  // The scores for `Strips` blocks from `key` on. Those outside `from` to `to` mean nothing.
  template <int Rows, int Strips>
  CAIRN_INLINE void score(i64 first, i64 key, i64 from, i64 to, float* scores) const {
    const Stored *keys[Strips], *values[Strips];
#pragma GCC unroll 4
    for (int strip = 0; strip < Strips; ++strip) {
      const i64 start = std::clamp(key + strip * kBlock, from, to - 1) / kBlock * kBlock;
      keys[strip] = keys_at(start), values[strip] = values_at(start);
    }
    Floats sum[Rows][Strips * kVectors] = {};
    if constexpr (kIsInt8)
      start_sums(sum, [&](int row, int) { return splat(sights_[first + row].shift); });
    for (i64 w = 0; w < pages_.key_width; w += kBlock) {
      const float* words = query_at(first, w);
#pragma GCC unroll 1
      for (i64 at = w * kBlock; at < (w + kBlock) * kBlock; at += kPerWord * kBlock) {
        // Each product fetches the other's next blocks, which the hardware cannot foresee.
#pragma GCC unroll 4
        for (const Stored* ahead : values) __builtin_prefetch(ahead + at, 0, 2);
        add_products<Operands>(sum, words++, kBlock / kPerWord, [&](int v) {
          return Operands::keys(keys[v / kVectors] + at + v % kVectors * kLanes);
        });
      }
    }
    if constexpr (kPerWord > 1)
      start_sums(sum, [&](int row, int v) { return sum[row][v] * (float)a_.scale; });
    store_sums(sum, scores, kChunk);
  }

  // Adds the weighted values to `Strips` strips of the sums, from channel `w` on.
  template <int Rows, int Strips>
  CAIRN_INLINE void blend(float* sums, const float* fade, i64 w, i64 base, i64 from, i64 to) const {
    const i64 width = pages_.value_width;
    Floats sum[Rows][Strips * kVectors];
    start_sums(sum, [&](int row, int v) {
      return load(sums + row * width + w + v * kLanes) * fade[row];
    });
    // Exactly `from` to `to`: a stale value could be NaN, which a weight of zero does not hide.
    for (i64 key = from; key < to;) {
      const Stored* values = values_at(key) + w;
      const Stored* ahead = keys_after(key) + w * kBlock;
#pragma GCC unroll 1
      for (const i64 stop = std::min(to, round_up(key + 1, kBlock)); key < stop; ++key) {
        for (i64 at = 0; at < Strips * kBlock; at += 64 / sizeof(Stored))
          __builtin_prefetch(ahead + at, 0, 2);
        add_products<Singles<Stored>>(sum, scores_ + key - base, kChunk,
                                      [&](int v) { return load(values + v * kLanes); });
        values += width, ahead += Strips * kBlock;
      }
    }
    store_sums(sum, sums + w, width);
  }

  // Turns the scores of so many queries for the keys `base` to `to` into weights.
  // `fade` gets the factor by which each one's earlier sums shrink.
  __attribute__((noinline)) void weigh(const Partial& partial, i64 first, i64 rows, i64 base,
                                       i64 to, float* fade) const {
    float *const peaks = partial.peaks + first, *const masses = partial.masses + first;
    for (i64 row = 0; row < rows; ++row) {
      const Floats peak = masked(sights_[first + row], scores_ + row * kChunk, base, to);
      const float top = std::max(peaks[row], max_of(peak));
      fade[row] = peaks[row] - top;
      peaks[row] = top;
    }
    for (i64 row = 0; row < rows; row += kLanes) store(fade + row, exp(load(fade + row)));
    for (i64 row = 0; row < rows; ++row) {
      float* const scores = scores_ + row * kChunk;
      const float top = peaks[row];
      Floats mass = {};
#pragma GCC unroll 2
      for (i64 at = 0; at < to - base; at += kLanes) {
        const Floats weight = exp_of_negative(load(scores + at) - top);
        store(scores + at, weight);
        mass += weight;
      }
      masses[row] = masses[row] * fade[row] + sum_of(mass);
    }
  }

  // Caps, slopes and masks a query's scores, and returns the highest in each lane.
  CAIRN_INLINE Floats masked(const Sight& sight, float* scores, i64 base, i64 to) const {
    const std::int32_t low = sight.oldest - base, high = sight.newest - base;
    const float cap = a_.soft_cap, slope = sight.slope;
    const bool is_plain = cap == 0 && slope == 0 && low <= 0;
    Floats peak = splat(-kInfinity);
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
    return peak;
  }

  const Attention& a_;
  const Pages& pages_;
  const Task task_;
  const i64 count_;
  const std::int32_t* const blocks_;
  const i64 block_count_, length_, first_position_;
  float *scores_, *queries_, *own_partials_;
  Sight* sights_;
};

template <class Worker>
void attend_all(const Attention& a, const std::vector<Task>& tasks) {
  const i64 count = tasks.size();
  // Where each task's spans start among all, if they are shared out.
  i64 starts[kEnoughTasks + 1] = {}, size = 0, most = 0;
  for (i64 i = 0; i < count && count < kEnoughTasks; ++i) {
    const Worker attender(a, tasks[i]);
    starts[i + 1] = starts[i] + attender.spans();
    size = std::max(size, attender.partial_size());
    most = std::max(most, attender.spans());
  }
  if (most < 2) return parallel_for(count, [&](i64 i) { Worker(a, tasks[i]).run(nullptr); });

  static thread_local Scratch scratch;
  float* const partials = scratch.reserve(starts[count] * size);
  // A block's heads lie side by side, so what the hardware fetches beyond one serves the next.
  parallel_for(most * count, [&](i64 number) {
    const i64 span = number / count, i = number % count;
    if (span >= starts[i + 1] - starts[i]) return;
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
  for (size_t next = 1; next < tasks.size(); ++next)
    tasks[next - 1].next_row = tasks[next].row, tasks[next - 1].next_head = tasks[next].head;
  with_type(a.pages.type, [&](auto element) {
    using T = decltype(element);
    if (a.is_int8()) return attend_all<Attender<T, Singles<Code>>>(a, tasks);
#ifdef CAIRN_BF16_PAIRS
    if (std::is_same_v<T, Bf16> && multiplies_bf16_pairs())
      return attend_all<Attender<Bf16, Pairs>>(a, tasks);
#endif
    attend_all<Attender<T, Singles<T>>>(a, tasks);
  });
}

}  // namespace

CAIRN_KERNEL(cache_write, CacheWrite)
CAIRN_KERNEL(attention, Attention)

}  // namespace cairn
