// Absorbed latent attention. The cache's keys are the latents, and its values the rotary keys.
#include "codes.h"
#include "latent_strip.h"
#include "pages.h"

namespace cairn {
namespace {

struct LatentAttention {
  Pages pages;
  Heads query, rotary, out;
  PagedRows rows;
  i64 heads;
  double scale;
  float* lse;  // Null, or [tokens][heads] for the log of each softmax's denominator.
};

// Up to 16 queries. They are numbered by token, and then by head.
struct Task {
  i64 row, first, count;
};

template <class T>
void attend(const LatentAttention& a, const Task& task) {
  const i64 width = a.pages.key_width, turned = a.pages.value_width;
  const i64 length = a.rows.length(task.row), offset = length - a.rows.starts[task.row + 1];
  const auto block_of = [&](i64 key) { return a.rows.blocks.at(task.row, key / kBlock); };
  const auto head_of = [&](const Heads& heads, i64 query) {
    return heads.at<T>((task.first + query) / a.heads, (task.first + query) % a.heads);
  };
  const auto latents_at = [&](i64 key) {
    return (const T*)a.pages.keys + block_of(key) * a.pages.key_block_stride;
  };
  LatentStrip<false> strip(width, turned);
  for (i64 query = 0; query < task.count; ++query) {
    strip.set_query(query, head_of(a.query, query), head_of(a.rotary, query), a.scale);
    strip.last_seen[query] = offset + (task.first + query) / a.heads;
  }
  const i64 end = strip.last_seen[task.count - 1] + 1;
  for (i64 key = 0; key < end; key += kBlock) {
    convert(latents_at(key), strip.latents, width * kBlock);
    convert((const T*)a.pages.values + block_of(key) * a.pages.value_block_stride,
            strip.rotary, turned * kBlock);
    const T* upcoming = latents_at(std::min(key + kBlock, end - 1));
    strip.take(key, std::min<i64>(kBlock, end - key), [&](i64 w) {
      for (i64 at = 0; at < kStripRows * kBlock; at += 64 / sizeof(T))
        __builtin_prefetch(upcoming + w * kBlock + at, 0, 2);
    });
  }
  for (i64 query = 0; query < task.count; ++query) {
    const float lse = strip.finish(query, head_of(a.out, query));
    if (a.lse) a.lse[task.first + query] = lse;
  }
}

std::vector<Task> tasks_of(const QueryRows& rows, i64 heads) {
  std::vector<Task> tasks;
  for (i64 row = 0, live = rows.live(); row < live; ++row) {
    const i64 stop = rows.stop(row) * heads;
    for (i64 query = rows.starts[row] * heads; query < stop; query += kStrip)
      tasks.push_back({row, query, std::min<i64>(kStrip, stop - query)});
  }
  return tasks;
}

void latent_attention(const LatentAttention& a) {
  const std::vector<Task> tasks = tasks_of(a.rows, a.heads);
  with_type(a.pages.type, [&](auto element) {
    parallel_for(tasks.size(), [&](i64 i) { attend<decltype(element)>(a, tasks[i]); });
  });
}

// Over packed int8 entries, in blocks of any size.
struct Int8LatentAttention {
  Heads entries;  // Here by block and entry.
  EntryForm form;
  i64 per_block;
  Heads query, rotary, out;
  PagedRows rows;
  Type type;
  i64 heads;
  double scale;
  float* lse;
};

template <class T>
void attend(const Int8LatentAttention& a, const Task& task) {
  const i64 room = a.rows.blocks.columns * a.per_block;
  const i64 length = std::clamp<i64>(a.rows.lengths[task.row], 0, room);
  const auto head_of = [&](const Heads& heads, i64 query) {
    return heads.at<T>((task.first + query) / a.heads, (task.first + query) % a.heads);
  };
  const auto entry_at = [&](std::uint32_t key) {
    const std::uint32_t each = a.per_block;
    return a.entries.at<Code>(a.rows.blocks.at(task.row, key / each), key % each);
  };
  LatentStrip<true> strip(a.form.width, a.form.turned);
  for (i64 query = 0; query < task.count; ++query) {
    strip.set_query(query, head_of(a.query, query), head_of(a.rotary, query), a.scale);
    strip.last_seen[query] = length - a.rows.starts[task.row + 1] + (task.first + query) / a.heads;
  }
  const i64 end = strip.last_seen[task.count - 1] + 1;
  for (i64 first = 0; first < end; first += kStrip) {
    const i64 count = std::min<i64>(kStrip, end - first);
    for (i64 key = 0; key < count; ++key)
      a.form.decode<T>(entry_at(first + key), nullptr, strip.latents + key * a.form.width,
                       strip.rotary + key * a.form.turned);
    const Code* upcoming = entry_at(std::min(first + kStrip, end - 1));
    strip.take(first, count, [&](i64 w) {
      for (i64 at = 0; at < kStripRows * kStrip; at += 64)
        __builtin_prefetch(upcoming + w * kStrip + at, 0, 2);
    });
  }
  for (i64 query = 0; query < task.count; ++query) {
    const float lse = strip.finish(query, head_of(a.out, query));
    if (a.lse) a.lse[task.first + query] = lse;
  }
}

void int8_latent_attention(const Int8LatentAttention& a) {
  const std::vector<Task> tasks = tasks_of(a.rows, a.heads);
  with_type(a.type, [&](auto element) {
    parallel_for(tasks.size(), [&](i64 i) { attend<decltype(element)>(a, tasks[i]); });
  });
}

}  // namespace

CAIRN_KERNEL(latent_attention, LatentAttention)
CAIRN_KERNEL(int8_latent_attention, Int8LatentAttention)

}  // namespace cairn
