// The lightning indexer: scoring the entries that a token may see, and keeping the best.
#include <functional>

#include "entries.h"
#include "strips.h"

namespace cairn {
namespace {

struct SelectEntries {
  EntryCache cache;
  Heads query;
  const void* weights;
  i64 weights_stride;
  std::int32_t* out;   // [tokens][count]
  std::int32_t* runs;  // Null, or the shortlist: [tokens][run_count].
  i64 run_count, run_size, nominates;
  Type type;
  i64 tokens, heads, count;

  bool restricted() const { return runs && !nominates; }

  // The number of a token's candidate.
  i64 entry(i64 token, i64 at) const {
    return restricted() ? runs[token * run_count + at / run_size] * run_size + at % run_size : at;
  }

  i64 candidates(i64 token) const {
    const i64 visible = cache.keys.visible(token);
    if (!restricted()) return visible;
    i64 total = 0;
    for (const std::int32_t* run = runs + token * run_count; total < run_count * run_size; ++run) {
      const i64 inside = *run < 0 ? 0 : std::clamp<i64>(visible - *run * run_size, 0, run_size);
      total += inside;
      if (inside < run_size) break;
    }
    return total;
  }

  // Whether it would keep them all, whatever their scores.
  bool keeps_all(i64 candidates) const {
    return candidates <= count && !(nominates && candidates > run_count * run_size);
  }
};

// A task scores this many candidates, so that a single decoding token uses every thread.
constexpr i64 kSpan = 1024;
constexpr i64 kScoresAtOnce = 1 << 20;

// The heads lie side by side in the lanes, and each number of an entry is broadcast across them.
template <class T>
void score_span(const SelectEntries& a, i64 token, i64 first, i64 stop, float* scores) {
  const i64 width = a.cache.form.width, heads = round_up(a.heads, kStrip);
  static thread_local Scratch scratch;
  float* const queries = scratch.reserve((width + 1) * heads + kStripRows * width);
  float *const weights = queries + width * heads, *const keys = weights + heads;
  std::fill(queries, keys + kStripRows * width, 0.0f);
  convert((const T*)a.weights + token * a.weights_stride, weights, a.heads);
  for (i64 head = 0; head < a.heads; ++head) {
    convert(a.query.at<T>(token, head), keys, width);
    float* const column = queries + head / kStrip * width * kStrip + head % kStrip;
    for (i64 w = 0; w < width; ++w) column[w * kStrip] = keys[w];
  }
  for (i64 at = first; at < stop; at += kStripRows) {
    const i64 count = std::min<i64>(kStripRows, stop - at);
    for (i64 key = 0; key < count; ++key) {
      const EntryCache::Place place = a.cache.at<T>(token, a.entry(token, at + key));
      a.cache.form.decode<T>(place.own, place.beside, keys + key * width, nullptr);
    }
    Floats totals[kStripRows] = {};
    for (i64 head = 0; head < heads; head += kStrip) {
      Floats sum[kStripRows][kVectors] = {};
      accumulate(sum, keys, width, queries + head * width, kStrip, width);
      for (int key = 0; key < kStripRows; ++key)
        for (int v = 0; v < kVectors; ++v)
          totals[key] = fused(larger(sum[key][v], Floats{}), load(weights + head + v * kLanes),
                              totals[key]);
    }
    for (i64 key = 0; key < count; ++key) {
      const float score = sum_of(totals[key]);
      scores[at + key] = score == score ? score : -kInfinity;  // A NaN has no place in an order.
    }
  }
}

// Fills `out` with the rising places of the best `scores`, of which the earliest win ties.
void keep_best(const float* scores, i64 total, std::int32_t* out, i64 count) {
  i64 kept = 0;
  if (total <= count) {
    for (; kept < total; ++kept) out[kept] = kept;
  } else {
    std::vector<float> ranked(scores, scores + total);
    std::nth_element(ranked.begin(), ranked.begin() + count - 1, ranked.end(), std::greater<>());
    const float least = ranked[count - 1];
    i64 ties = std::count(ranked.begin(), ranked.begin() + count, least);
    for (i64 at = 0; kept < count; ++at)
      if (scores[at] > least || (scores[at] == least && ties-- > 0)) out[kept++] = at;
  }
  std::fill(out + kept, out + count, -1);
}

void choose(const SelectEntries& a, i64 token, const float* scores, i64 total) {
  std::int32_t* const out = a.out + token * a.count;
  keep_best(scores, total, out, a.count);
  for (i64 at = 0; at < std::min(total, a.count); ++at) out[at] = a.entry(token, out[at]);
  if (!a.nominates) return;
  std::vector<float> peaks(divide_up(total, a.run_size), kInfinity);
  for (i64 run = 0; run + 1 < (i64)peaks.size(); ++run)
    peaks[run] = *std::max_element(scores + run * a.run_size, scores + (run + 1) * a.run_size);
  keep_best(peaks.data(), peaks.size(), a.runs + token * a.run_count, a.run_count);
}

void select_entries(const SelectEntries& a) {
  struct Task {
    i64 token, first, stop;
  };
  std::vector<float> scores;
  for (i64 first = 0, stop = 0; first < a.tokens; first = stop) {
    std::vector<Task> tasks;
    std::vector<i64> starts = {0};
    for (; stop < a.tokens && starts.back() < kScoresAtOnce; ++stop) {
      const i64 total = a.candidates(stop);
      for (i64 at = 0; at < total && !a.keeps_all(total); at += kSpan)
        tasks.push_back({stop, at, std::min(at + kSpan, total)});
      starts.push_back(starts.back() + total);
    }
    scores.resize(starts.back());
    const auto scores_of = [&](i64 token) { return scores.data() + starts[token - first]; };
    with_type(a.type, [&](auto element) {
      parallel_for(tasks.size(), [&](i64 i) {
        const Task& task = tasks[i];
        score_span<decltype(element)>(a, task.token, task.first, task.stop, scores_of(task.token));
      });
    });
    parallel_for(stop - first, [&](i64 i) {
      choose(a, first + i, scores_of(first + i), starts[i + 1] - starts[i]);
    });
  }
}

struct SelectBlocks {
  Entries keys;
  Heads query;
  std::int32_t* out;  // [heads][tokens][count]
  Type type;
  i64 tokens, heads, count, size;

  i64 blocks(i64 token) const { return divide_up(keys.visible(token), size); }
};

// Raises each head's peak to its best score in a whole block. The peaks lie `apart` floats apart.
template <class T>
void score_block(const SelectBlocks& a, i64 token, i64 block, float* peaks, i64 apart) {
  const i64 width = a.keys.width, padded = round_up(width, kLanes);
  static thread_local Scratch scratch;
  float* const queries = scratch.reserve((a.heads + 1) * padded);
  float* const key = queries + a.heads * padded;
  std::fill(queries, key + padded, 0.0f);
  for (i64 head = 0; head < a.heads; ++head)
    convert(a.query.at<T>(token, head), queries + head * padded, width);
  for (i64 at = block * a.size; at < (block + 1) * a.size; ++at) {
    convert(a.keys.at<T>(token, at), key, width);
    for (i64 head = 0; head < a.heads; ++head) {
      Floats sum = {};
      for (i64 w = 0; w < padded; w += kLanes)
        sum = fused(load(key + w), load(queries + head * padded + w), sum);
      peaks[head * apart] = std::max(peaks[head * apart], sum_of(sum));  // It passes a NaN over.
    }
  }
}

void select_blocks(const SelectBlocks& a) {
  std::vector<float> peaks;  // [token][head][block]
  for (i64 first = 0, stop = 0; first < a.tokens; first = stop) {
    std::vector<std::pair<i64, i64>> tasks;
    std::vector<i64> starts = {0};
    for (; stop < a.tokens && starts.back() < kScoresAtOnce; ++stop) {
      const i64 blocks = a.blocks(stop);
      for (i64 block = 0; block + 1 < blocks && blocks > a.count; ++block)
        tasks.emplace_back(stop, block);
      starts.push_back(starts.back() + a.heads * blocks);
    }
    peaks.assign(starts.back(), -kInfinity);
    const auto peaks_of = [&](i64 token) { return peaks.data() + starts[token - first]; };
    with_type(a.type, [&](auto element) {
      parallel_for(tasks.size(), [&](i64 i) {
        const auto [token, block] = tasks[i];
        score_block<decltype(element)>(a, token, block, peaks_of(token) + block, a.blocks(token));
      });
    });
    parallel_for((stop - first) * a.heads, [&](i64 i) {
      const i64 token = first + i / a.heads, head = i % a.heads, blocks = a.blocks(token);
      float* const own = peaks_of(token) + head * blocks;
      if (blocks) own[blocks - 1] = kInfinity;
      keep_best(own, blocks, a.out + (head * a.tokens + token) * a.count, a.count);
    });
  }
}

}  // namespace

CAIRN_KERNEL(select_entries, SelectEntries)
CAIRN_KERNEL(select_blocks, SelectBlocks)

}  // namespace cairn
