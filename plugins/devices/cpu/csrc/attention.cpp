// Paged attention, for decode and prefill alike.
//
// Softmax is computed online, over chunks of keys that start at multiples of kChunk. A query's
// result therefore does not depend on the queries that it is computed with.
#include <cmath>

#include "pages.h"

namespace cairn {
namespace {

constexpr int kRows = kLanes == 4 ? 3 : kTileRows;
constexpr i64 kChunk = 128;
// Query heads per task: all of them use each chunk while it is in cache.
constexpr i64 kQueriesPerTask = 48;

struct CacheWrite {
  Pages pages;
  Heads key, value;
  const std::int32_t* slots;
  i64 tokens;
};

void cache_write(const CacheWrite& a) {
  const Pages& pages = a.pages;
  with_type(pages.type, [&](auto element) {
    using T = decltype(element);
    parallel_rows(a.tokens, 2 * pages.heads * pages.key_width, [&](i64 token) {
      if (a.slots[token] < 0) return;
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
  const std::int32_t* blocks;
  i64 blocks_stride;
  const std::int32_t* query_starts;
  const std::int32_t* lengths;
  i64 tokens, group;  // `group` query heads share each head of the cache.
  i64 window;         // 0 for none.
  double scale, soft_cap;
  i64 causal;  // Or else each query sees all of its row.
  float* lse;  // Null, or [tokens][heads] for the log of each softmax's denominator.
};

// Consecutive tokens of one row, for one head of the cache.
struct Task {
  i64 row, head, first_token, tokens;
};

template <class T>
class Attender {
 public:
  Attender(const Attention& a, const Task& task)
      : a_(a),
        pages_(a.pages),
        task_(task),
        count_(task.tokens * a.group),
        blocks_(a.blocks + task.row * a.blocks_stride),
        first_position_(a.lengths[task.row] - (a.query_starts[task.row + 1] - task.first_token)) {
    static thread_local Scratch scratch;
    const i64 per_query = pages_.key_width + pages_.value_width + 2;
    scores_ = scratch.reserve(kRows * kChunk + count_ * per_query);
    queries_ = scores_ + kRows * kChunk;
    sums_ = queries_ + count_ * pages_.key_width;
    peaks_ = sums_ + count_ * pages_.value_width;
    masses_ = peaks_ + count_;
  }

  void run() {
    begin();
    const bool padding = a_.lengths[task_.row] == 0;
    if (!padding)
      for (i64 chunk = oldest(0) / kChunk * kChunk; chunk <= position(count_ - 1); chunk += kChunk)
        for (i64 first = 0; first < count_; first += kRows)
          with_count<kRows>(std::min<i64>(kRows, count_ - first),
                            [&](auto rows) { attend<rows>(first, chunk); });
    for (i64 query = 0; query < count_; ++query) {
      const float inverse = padding ? 0 : 1 / masses_[query];
      T* out = head_of(a_.out, query);
      for (i64 w = 0; w < pages_.value_width; w += kLanes)
        store(out + w, load(sums_ + query * pages_.value_width + w) * inverse);
      if (a_.lse)
        a_.lse[((task_.first_token + query / a_.group) * pages_.heads + task_.head) * a_.group +
               query % a_.group] = peaks_[query] + std::log(masses_[query]);
    }
  }

 private:
  // The last key that a query sees.
  i64 position(i64 query) const {
    return a_.causal ? first_position_ + query / a_.group : a_.lengths[task_.row] - 1;
  }

  i64 oldest(i64 query) const {
    return a_.window ? std::max<i64>(0, position(query) + 1 - a_.window) : 0;
  }

  T* head_of(const Heads& heads, i64 query) const {
    return heads.at<T>(task_.first_token + query / a_.group,
                       task_.head * a_.group + query % a_.group);
  }

  const T* keys_at(i64 key) const {
    return (const T*)pages_.keys + blocks_[key / kBlock] * pages_.key_block_stride +
           task_.head * pages_.key_width * kBlock;
  }

  const T* values_at(i64 key) const {
    return (const T*)pages_.values + blocks_[key / kBlock] * pages_.value_block_stride +
           (task_.head * kBlock + key % kBlock) * pages_.value_width;
  }

  void begin() {
    for (i64 query = 0; query < count_; ++query) {
      const T* from = head_of(a_.query, query);
      for (i64 w = 0; w < pages_.key_width; w += kLanes)
        store(queries_ + query * pages_.key_width + w, load(from + w) * (float)a_.scale);
    }
    std::fill_n(sums_, count_ * pages_.value_width, 0.0f);
    // Finite, so that a chunk that is all masked for a query subtracts no infinities.
    std::fill_n(peaks_, count_, std::numeric_limits<float>::lowest());
    std::fill_n(masses_, count_, 0.0f);
  }

  // Takes the keys of one chunk into account, for `Rows` queries from `first` on.
  template <int Rows>
  __attribute__((noinline)) void attend(i64 first, i64 chunk) {
    const i64 from = std::max(chunk, oldest(first));
    const i64 to = std::min(chunk + kChunk, position(first + Rows - 1) + 1);
    if (from >= to) return;
    const i64 base = from / kBlock * kBlock;
    const i64 key_width = pages_.key_width, value_width = pages_.value_width;

    for (i64 key = base; key < to; key += kBlock) {
      // The first queries to meet a block find it in memory, where the next one is not adjacent.
      if (first == 0) {
        prefetch(values_at(key), kBlock * value_width);
        if (key + kBlock <= position(count_ - 1))
          prefetch(keys_at(key + kBlock), kBlock * key_width);
      }
      Floats sum[Rows][kVectors] = {};
      accumulate(sum, queries_ + first * key_width, key_width, keys_at(key), kBlock, key_width);
      store_sums(sum, scores_ + key - base, kChunk);
    }

    float fade[Rows];
    for (int row = 0; row < Rows; ++row)
      fade[row] = weigh(first + row, scores_ + row * kChunk, base, to);

    for (i64 w = 0; w < value_width; w += kBlock) {
      float* sums = sums_ + first * value_width + w;
      Floats sum[Rows][kVectors];
      start_sums(sum, [&](int row, int v) {
        return load(sums + row * value_width + v * kLanes) * fade[row];
      });
      // Exactly `from` to `to`: a stale value could be NaN, which a weight of zero does not hide.
      for (i64 key = from, stop; key < to; key = stop) {
        stop = std::min(to, round_up(key + 1, kBlock));
        accumulate(sum, scores_ + key - base, kChunk, values_at(key) + w, value_width, stop - key);
      }
      store_sums(sum, sums, value_width);
    }
  }

  // Turns a query's scores for the keys `base` to `to` into weights.
  // Returns the factor by which its earlier sums shrink.
  float weigh(i64 query, float* scores, i64 base, i64 to) {
    const std::int32_t low = oldest(query) - base, high = position(query) - base;
    const float cap = a_.soft_cap;
    Floats peak = splat(peaks_[query]);
    for (std::int32_t at = 0; at < to - base; at += kLanes) {
      Floats score = load(scores + at);
      if (cap != 0) score = cap * tanh(score * (1 / cap));
      const Ints key = lane_numbers() + at;
      score = (key >= low) & (key <= high) ? score : splat(-kInfinity);
      store(scores + at, score);
      peak = larger(score, peak);
    }
    const float top = max_of(peak);
    Floats mass = {};
    for (i64 at = 0; at < to - base; at += kLanes) {
      const Floats weight = exp(load(scores + at) - top);
      store(scores + at, weight);
      mass += weight;
    }
    const float fade = exp(splat(peaks_[query] - top))[0];
    peaks_[query] = top;
    masses_[query] = masses_[query] * fade + sum_of(mass);
    return fade;
  }

  static void prefetch(const T* from, i64 count) {
    for (i64 at = 0; at < count; at += 64 / sizeof(T)) __builtin_prefetch(from + at, 0, 2);
  }

  const Attention& a_;
  const Pages& pages_;
  const Task task_;
  const i64 count_;
  const std::int32_t* const blocks_;
  const i64 first_position_;
  float *scores_, *queries_, *sums_, *peaks_, *masses_;
};

void attention(const Attention& a) {
  static thread_local std::vector<Task> planned;
  std::vector<Task>& tasks = planned;  // The helpers must see this thread's list.
  tasks.clear();
  const i64 step = std::max<i64>(1, kQueriesPerTask / a.group);
  for (i64 row = 0; a.query_starts[row] < a.tokens; ++row) {
    const i64 stop = a.query_starts[row + 1];
    for (i64 head = 0; head < a.pages.heads; ++head)
      for (i64 token = a.query_starts[row]; token < stop; token += step)
        tasks.push_back({row, head, token, std::min(step, stop - token)});
  }
  with_type(a.pages.type, [&](auto element) {
    parallel_for(tasks.size(), [&](i64 i) { Attender<decltype(element)>(a, tasks[i]).run(); });
  });
}

}  // namespace

CAIRN_KERNEL(cache_write, CacheWrite)
CAIRN_KERNEL(attention, Attention)

}  // namespace cairn
