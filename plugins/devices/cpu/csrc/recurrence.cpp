// The linear recurrence of Mamba2 and of the delta rule. A head's state is [value][key].
//
// A short row, or one with drafts, takes one pass for each token. Any other goes by chunks of 16
// tokens, in which nearly all the work is matrix products.
#include "strips.h"

namespace cairn {
namespace {

constexpr int kChunk = kStrip;
constexpr i64 kShortRow = 4;

struct Recur {
  Heads query, key, value, out;
  Type type;
  const float* log_decay;  // [tokens][heads][decays], which are 1 or the key's width.
  const float* strength;   // [tokens][heads]
  const float* skip;       // Null, or [heads].
  void* state;
  Type state_type;
  i64 state_stride;
  StateBlocks blocks;
  QueryRows rows;
  i64 heads, group, key_width, value_width, decays, corrects;
};

// Products of many decays pass through the subnormals, where some processors are very slow.
class FlushSubnormals {
#if defined(__AVX2__)
 public:
  FlushSubnormals() { _mm_setcsr(before_ | 0x8040); }
  ~FlushSubnormals() { _mm_setcsr(before_); }

 private:
  const unsigned before_ = _mm_getcsr();
#endif
};

template <class T, class S>
class Head {
 public:
  Head(const Recur& a, i64 first_token, i64 head)
      : a_(a),
        head_(head),
        keys_(a.key_width),
        values_(a.value_width),
        skip_(a.skip ? a.skip[head] : 0),
        state_(state_after(first_token)) {
    static thread_local Scratch scratch;
    query_ = scratch.reserve((4 + 3 * kChunk + values_) * keys_ + 2 * values_);
    key_ = query_ + keys_;
    decay_ = key_ + keys_;
    kept_ = decay_ + keys_;
    faded_queries_ = kept_ + keys_;
    faded_keys_ = faded_queries_ + kChunk * keys_;
    written_ = faded_keys_ + kChunk * keys_;
    strips_ = written_ + kChunk * keys_;
    line_ = strips_ + values_ * keys_;
  }

  void step(i64 token) {
    S* const next = state_after(token);
    load_token(token);
    Floats overlap = {};
    for (i64 k = 0; k < keys_; k += kLanes) {
      overlap = fused(load(query_ + k), load(key_ + k), overlap);
      store(faded_queries_ + k, load(query_ + k) * load(decay_ + k));
      store(faded_keys_ + k, load(key_ + k) * load(decay_ + k));
    }
    const float echo = sum_of(overlap), strength = strength_of(token);
    convert(a_.value.at<T>(token, head_), line_, values_);
    for (i64 v = 0; v < values_; ++v) {
      const S* const state = state_ + v * keys_;
      Floats recalled = {}, answer = {};
      for (i64 k = 0; k < keys_; k += kLanes) {
        __builtin_prefetch(state + k + 2048 / sizeof(S), 1);
        recalled = fused(load(state + k), load(faded_keys_ + k), recalled);
        answer = fused(load(state + k), load(faded_queries_ + k), answer);
      }
      const float update = strength * (line_[v] - (a_.corrects ? sum_of(recalled) : 0));
      line_[v] = sum_of(answer) + update * echo + skip_ * line_[v];
      for (i64 k = 0; k < keys_; k += kLanes)
        store(next + v * keys_ + k,
              fused(splat(update), load(key_ + k), load(state + k) * load(decay_ + k)));
    }
    state_ = next;
    for (i64 v = 0; v < values_; v += kLanes)
      store(a_.out.at<T>(token, head_) + v, load(line_ + v));
  }

  void run_chunks(i64 first, i64 stop) {
    for (i64 v = 0; v < values_; ++v) {
      convert(state_ + v * keys_, key_, keys_);
      for (i64 k = 0; k < keys_; ++k) strip_of(v)[k * kStrip] = key_[k];
    }
    for (i64 token = first; token < stop; token += kChunk) {
      const i64 count = std::min<i64>(kChunk, stop - token);
      relate(token, count);
      for (i64 v = 0; v < values_; v += kStrip) advance(token, count, v);
    }
    for (i64 v = 0; v < values_; ++v) {
      for (i64 k = 0; k < keys_; ++k) key_[k] = strip_of(v)[k * kStrip];
      for (i64 k = 0; k < keys_; k += kLanes) store(state_ + v * keys_ + k, load(key_ + k));
    }
  }

 private:
  S* state_after(i64 token) const {
    return (S*)a_.state + a_.blocks[token] * a_.state_stride + head_ * keys_ * values_;
  }

  float strength_of(i64 token) const { return a_.strength[token * a_.heads + head_]; }
  float* strip_of(i64 v) const { return strips_ + v / kStrip * kStrip * keys_ + v % kStrip; }

  void load_token(i64 token) {
    convert(a_.query.at<T>(token, head_ / a_.group), query_, keys_);
    convert(a_.key.at<T>(token, head_ / a_.group), key_, keys_);
    const float* log_decay = a_.log_decay + (token * a_.heads + head_) * a_.decays;
    const Floats uniform = exp(splat(*log_decay));
    for (i64 k = 0; k < keys_; k += kLanes)
      store(decay_ + k, a_.decays == 1 ? uniform : exp(load(log_decay + k)));
  }

  // How the chunk's tokens meet the state before it, each other, and the state after it.
  // Decays are only ever multiplied: dividing by their product could overflow.
  void relate(i64 first, i64 count) {
    std::fill_n(kept_, keys_, 1.0f);
    std::fill(faded_queries_, strips_, 0.0f);
    for (int t = 0; t < count; ++t) {
      load_token(first + t);
      for (i64 k = 0; k < keys_; k += kLanes) {
        store(kept_ + k, load(kept_ + k) * load(decay_ + k));
        store(faded_queries_ + t * keys_ + k, load(query_ + k) * load(kept_ + k));
        store(faded_keys_ + t * keys_ + k, load(key_ + k) * load(kept_ + k));
      }
      for (int lane = 0; lane < kChunk; lane += kLanes) {
        Floats with_query[2] = {}, with_key[2] = {};
        const Ints own = lane_numbers() + lane == t;
        for (i64 pair = 0; pair < keys_ && lane <= t; pair += 2)
          for (int odd = 0; odd < 2; ++odd) {
            const i64 k = pair + odd;
            const Floats key = splat(key_[k]);
            const Floats earlier = own ? key : load(written_ + k * kChunk + lane) * decay_[k];
            store(written_ + k * kChunk + lane, earlier);
            with_query[odd] = fused(splat(query_[k]), earlier, with_query[odd]);
            with_key[odd] = fused(key, earlier, with_key[odd]);
          }
        store(query_overlaps_[t] + lane, with_query[0] + with_query[1]);
        store(key_overlaps_[t] + lane, with_key[0] + with_key[1]);
      }
    }
  }

  // Takes 16 values of the state through the chunk.
  void advance(i64 first, i64 count, i64 v) {
    float* const state = strip_of(v);
    alignas(64) float updates[kChunk][kStrip] = {}, answers[kChunk][kStrip];
    for (int t = 0; t < count && a_.corrects; t += kStripRows) {
      Floats sum[kStripRows][kVectors] = {};
      accumulate(sum, faded_keys_ + t * keys_, keys_, state, kStrip, keys_);
      store_sums(sum, updates[t], kStrip);
    }
    for (int t = 0; t < count; ++t)
      for (int lane = 0; lane < kStrip; lane += kLanes) {
        Floats recalled = load(updates[t] + lane);
        for (int s = 0; s < t && a_.corrects; ++s)
          recalled = fused(splat(key_overlaps_[t][s]), load(updates[s] + lane), recalled);
        const Floats value = load(a_.value.at<T>(first + t, head_) + v + lane);
        store(updates[t] + lane, strength_of(first + t) * (value - recalled));
        store(answers[t] + lane, skip_ * value);
      }
    for (int t = 0; t < count; t += kStripRows) {
      Floats sum[kStripRows][kVectors];
      start_sums(sum, [&](int row, int i) {
        return t + row < count ? load(answers[t + row] + i * kLanes) : Floats{};
      });
      accumulate(sum, faded_queries_ + t * keys_, keys_, state, kStrip, keys_);
      accumulate(sum, query_overlaps_[t], kChunk, updates[0], kStrip,
                 std::min<i64>(count, t + kStripRows));
      store_sums(sum, answers[t], kStrip);
    }
    for (int t = 0; t < count; ++t)
      for (int lane = 0; lane < kStrip; lane += kLanes)
        store(a_.out.at<T>(first + t, head_) + v + lane, load(answers[t] + lane));
    for (i64 k = 0; k < keys_; k += kStripRows) {
      Floats sum[kStripRows][kVectors];
      start_sums(sum, [&](int row, int i) {
        return load(state + (k + row) * kStrip + i * kLanes) * kept_[k + row];
      });
      accumulate(sum, written_ + k * kChunk, kChunk, updates[0], kStrip, count);
      store_sums(sum, state + k * kStrip, kStrip);
    }
  }

  const Recur& a_;
  const i64 head_, keys_, values_;
  const float skip_;
  S* state_;
  float *query_, *key_, *decay_, *line_;  // Of one token.
  float* kept_;                           // The chunk's decays so far, multiplied.
  float *faded_queries_, *faded_keys_;    // [token][key]: times what is kept at that token.
  float* written_;                        // [key][token]: each key, times the decays after it.
  float* strips_;                         // The state in fp32, as [value / 16][key][16].
  alignas(64) float query_overlaps_[kChunk][kChunk] = {}, key_overlaps_[kChunk][kChunk];
};

template <class T, class S>
void recur_head(const Recur& a, i64 row, i64 head) {
  const i64 first = a.rows.starts[row], stop = a.rows.stop(row);
  if (first == stop || a.blocks[first] == 0) {
    for (i64 token = first; token < stop; ++token)
      std::fill_n(a.out.at<T>(token, head), a.value_width, T{});
    return;
  }
  [[maybe_unused]] const FlushSubnormals flush;
  Head<T, S> worker(a, first, head);
  const bool has_drafts = a.blocks[first] != a.blocks[stop - 1];
  if (stop - first > kShortRow && !has_drafts) return worker.run_chunks(first, stop);
  for (i64 token = first; token < stop; ++token) worker.step(token);
}

void recur(const Recur& a) {
  with_type(a.type, [&](auto element) {
    using T = decltype(element);
    // The heads go outside, so that each thread has its share of a long row.
    const i64 rows = a.rows.live();
    parallel_for(a.heads * rows, [&](i64 task) {
      if (a.state_type == Type::kFloat)
        recur_head<T, float>(a, task % rows, task / rows);
      else
        recur_head<T, T>(a, task % rows, task / rows);
    });
  });
}

}  // namespace

CAIRN_KERNEL(recur, Recur)

}  // namespace cairn
