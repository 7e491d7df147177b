// Absorbed latent attention. The cache's keys are the latents, and its values the rotary keys.
//
// All heads read the same cache, so 16 of a row's queries lie side by side in the lanes, and each
// number of the cache is broadcast across them. Softmax is online, a block at a time.
#include <cmath>

#include "pages.h"

namespace cairn {
namespace {

struct LatentAttention {
  Pages pages;
  Heads query, rotary, out;
  const std::int32_t* blocks;
  i64 blocks_stride;
  const std::int32_t* query_starts;
  const std::int32_t* lengths;
  i64 tokens, heads;
  double scale;
  float* lse;  // Null, or [tokens][heads] for the log of each softmax's denominator.
};

// Up to 16 queries. They are numbered by token, and then by head.
struct Task {
  i64 row, first, count;
};

template <class T>
class Attender {
 public:
  Attender(const LatentAttention& a, const Task& task)
      : a_(a), task_(task), rank_(a.pages.key_width), turned_(a.pages.value_width) {
    static thread_local Scratch scratch;
    queries_ = scratch.reserve((3 * rank_ + 2 * turned_) * kStrip);
    sums_ = queries_ + (rank_ + turned_) * kStrip;
    latents_ = sums_ + rank_ * kStrip;
    rotary_ = latents_ + rank_ * kBlock;
  }

  void run() {
    begin();
    const std::int32_t* blocks = a_.blocks + task_.row * a_.blocks_stride;
    const i64 end = a_.lengths[task_.row] ? positions_[task_.count - 1] + 1 : 0;
    for (i64 key = 0; key < end; key += kBlock) {
      convert(latents_of(blocks[key / kBlock]), latents_, rank_ * kBlock);
      convert((const T*)a_.pages.values + blocks[key / kBlock] * a_.pages.value_block_stride,
              rotary_, turned_ * kBlock);
      score();
      weigh(key);
      // No further than `end`: a stale value could be NaN, which a weight of zero does not hide.
      add(std::min<i64>(kBlock, end - key),
          latents_of(blocks[std::min(key + kBlock, end - 1) / kBlock]));
    }
    for (i64 query = 0; query < task_.count; ++query) {
      for (i64 w = 0; w < rank_; ++w)
        latents_[w] = end ? sums_[w * kStrip + query] / masses_[query] : 0;
      for (i64 w = 0; w < rank_; w += kLanes) store(head_of(a_.out, query) + w, load(latents_ + w));
      if (a_.lse) a_.lse[task_.first + query] = peaks_[query] + std::log(masses_[query]);
    }
  }

 private:
  T* head_of(const Heads& heads, i64 query) const {
    return heads.at<T>((task_.first + query) / a_.heads, (task_.first + query) % a_.heads);
  }

  const T* latents_of(i64 block) const {
    return (const T*)a_.pages.keys + block * a_.pages.key_block_stride;
  }

  void begin() {
    std::fill(queries_, latents_, 0.0f);
    std::fill_n(peaks_, kStrip, std::numeric_limits<float>::lowest());
    for (i64 query = 0; query < task_.count; ++query) {
      convert(head_of(a_.query, query), latents_, rank_);
      convert(head_of(a_.rotary, query), latents_ + rank_, turned_);
      for (i64 w = 0; w < rank_ + turned_; ++w)
        queries_[w * kStrip + query] = latents_[w] * (float)a_.scale;
      positions_[query] =
          a_.lengths[task_.row] - a_.query_starts[task_.row + 1] + (task_.first + query) / a_.heads;
    }
  }

  void score() {
    for (int key = 0; key < kBlock; key += kStripRows) {
      Floats sum[kStripRows][kVectors] = {};
      accumulate(sum, latents_ + key, 1, queries_, kStrip, rank_, kBlock);
      accumulate(sum, rotary_ + key * turned_, turned_, queries_ + rank_ * kStrip, kStrip, turned_);
      store_sums(sum, scores_[key], kStrip);
    }
  }

  void weigh(std::int32_t first_key) {
    for (int lane = 0; lane < kStrip; lane += kLanes) {
      const Ints position = read<Ints>(positions_ + lane);
      Floats peak = load(peaks_ + lane), score[kBlock], mass = {};
      for (int key = 0; key < kBlock; ++key) {
        score[key] = position >= first_key + key ? load(scores_[key] + lane) : splat(-kInfinity);
        peak = larger(score[key], peak);
      }
      for (int key = 0; key < kBlock; ++key) {
        store(scores_[key] + lane, exp(score[key] - peak));
        mass += load(scores_[key] + lane);
      }
      store(fades_ + lane, exp(load(peaks_ + lane) - peak));
      store(masses_ + lane, fused(load(masses_ + lane), load(fades_ + lane), mass));
      store(peaks_ + lane, peak);
    }
  }

  void add(i64 keys, const T* upcoming) {
    for (i64 w = 0; w < rank_; w += kStripRows) {
      for (i64 at = 0; at < kStripRows * kBlock; at += 64 / sizeof(T))
        __builtin_prefetch(upcoming + w * kBlock + at, 0, 2);
      Floats sum[kStripRows][kVectors];
      start_sums(sum, [&](int row, int v) {
        return load(sums_ + (w + row) * kStrip + v * kLanes) * load(fades_ + v * kLanes);
      });
      accumulate(sum, latents_ + w * kBlock, kBlock, scores_[0], kStrip, keys);
      store_sums(sum, sums_ + w * kStrip, kStrip);
    }
  }

  const LatentAttention& a_;
  const Task task_;
  const i64 rank_, turned_;
  float *queries_, *sums_;    // [width][query]
  float *latents_, *rotary_;  // One block, in fp32.
  alignas(64) float scores_[kBlock][kStrip], peaks_[kStrip], masses_[kStrip] = {}, fades_[kStrip];
  std::int32_t positions_[kStrip] = {};
};

void latent_attention(const LatentAttention& a) {
  std::vector<Task> tasks;
  for (i64 row = 0; a.query_starts[row] < a.tokens; ++row) {
    const i64 stop = a.query_starts[row + 1] * a.heads;
    for (i64 query = a.query_starts[row] * a.heads; query < stop; query += kStrip)
      tasks.push_back({row, query, std::min<i64>(kStrip, stop - query)});
  }
  with_type(a.pages.type, [&](auto element) {
    parallel_for(tasks.size(), [&](i64 i) { Attender<decltype(element)>(a, tasks[i]).run(); });
  });
}

}  // namespace

CAIRN_KERNEL(latent_attention, LatentAttention)

}  // namespace cairn
