// Attention of 16 queries over vectors that are both the keys and the values.
//
// All heads read the same vectors, so the queries lie side by side in the lanes, and each number of
// a vector is broadcast across them. Softmax is online, 16 vectors at a time.
#pragma once

#include <cmath>

#include "strips.h"

namespace cairn {

// `latents` is [vector][width] if ByVector, and otherwise [width][vector].
template <bool ByVector>
class LatentStrip {
 public:
  LatentStrip(i64 width, i64 turned) : width_(width), turned_(turned) {
    static thread_local Scratch scratch;
    queries_ = scratch.reserve((3 * width + 2 * turned) * kStrip);
    sums_ = queries_ + (width + turned) * kStrip;
    latents = sums_ + width * kStrip;
    rotary = latents + width * kStrip;
    std::fill(queries_, latents, 0.0f);
    std::fill_n(peaks_, kStrip, std::numeric_limits<float>::lowest());
  }

  // Before any vectors are put in.
  template <class T>
  void set_query(i64 query, const T* plain, const T* turned, float scale) {
    convert(plain, latents, width_);
    convert(turned, latents + width_, turned_);
    for (i64 w = 0; w < width_ + turned_; ++w) queries_[w * kStrip + query] = latents[w] * scale;
  }

  // One more score, of a vector of zeros.
  void set_sink(i64 query, float score) {
    peaks_[query] = score;
    masses_[query] = 1;
  }

  // Takes in the first `count` vectors, numbered from `first`. The others could be NaN, which a
  // weight of zero does not hide. `fetch(w)` is called for every kStripRows of the width.
  template <class Fetch>
  void take(std::int32_t first, i64 count, Fetch fetch) {
    score();
    weigh(first);
    for (i64 w = 0; w < width_; w += kStripRows) {
      fetch(w);
      Floats sum[kStripRows][kVectors];
      start_sums(sum, [&](int row, int v) {
        return load(sums_ + (w + row) * kStrip + v * kLanes) * load(fades_ + v * kLanes);
      });
      accumulate(sum, latents + w * along(), along(), scores_[0], kStrip, count, across());
      store_sums(sum, sums_ + w * kStrip, kStrip);
    }
  }

  // Writes a query's mean, which is zeros if it saw nothing. Returns the log of its denominator.
  template <class T>
  float finish(i64 query, T* out) {
    const float mass = masses_[query];
    for (i64 w = 0; w < width_; ++w) latents[w] = mass ? sums_[w * kStrip + query] / mass : 0;
    for (i64 w = 0; w < width_; w += kLanes) store(out + w, load(latents + w));
    return peaks_[query] + std::log(mass);
  }

  float *latents, *rotary;              // The next vectors. `rotary` is [vector][turned].
  std::int32_t last_seen[kStrip] = {};  // The number of each query's last vector.

 private:
  i64 along() const { return ByVector ? 1 : kStrip; }
  i64 across() const { return ByVector ? width_ : 1; }

  void score() {
    for (int key = 0; key < kStrip; key += kStripRows) {
      Floats sum[kStripRows][kVectors] = {};
      accumulate(sum, latents + key * across(), across(), queries_, kStrip, width_, along());
      accumulate(sum, rotary + key * turned_, turned_, queries_ + width_ * kStrip, kStrip, turned_);
      store_sums(sum, scores_[key], kStrip);
    }
  }

  void weigh(std::int32_t first) {
    for (int lane = 0; lane < kStrip; lane += kLanes) {
      const Ints last = read<Ints>(last_seen + lane);
      Floats peak = load(peaks_ + lane), score[kStrip], mass = {};
      for (int key = 0; key < kStrip; ++key) {
        score[key] = last >= first + key ? load(scores_[key] + lane) : splat(-kInfinity);
        peak = larger(score[key], peak);
      }
      for (int key = 0; key < kStrip; ++key) {
        store(scores_[key] + lane, exp(score[key] - peak));
        mass += load(scores_[key] + lane);
      }
      store(fades_ + lane, exp(load(peaks_ + lane) - peak));
      store(masses_ + lane, fused(load(masses_ + lane), load(fades_ + lane), mass));
      store(peaks_ + lane, peak);
    }
  }

  const i64 width_, turned_;
  float *queries_, *sums_;  // [width][query]
  alignas(64) float scores_[kStrip][kStrip], peaks_[kStrip], masses_[kStrip] = {}, fades_[kStrip];
};

}  // namespace cairn
