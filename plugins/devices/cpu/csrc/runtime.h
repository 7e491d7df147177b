// What every kernel needs: threads, scratch memory and a way to be called.
#pragma once

#include <vector>

#include "simd.h"

#define CAIRN_EXPORT extern "C" __attribute__((visibility("default")))

// A kernel takes one struct of 8-byte fields, so that Python can fill it and a graph can keep it.
// Its size is exported for Python to check.
#define CAIRN_KERNEL(name, Arguments)                              \
  CAIRN_EXPORT const i64 cairn_##name##_bytes = sizeof(Arguments); \
  CAIRN_EXPORT void cairn_##name(const Arguments* arguments) { name(*arguments); }

namespace cairn {

void run_tasks(i64 count, void (*task)(const void* context, i64 index), const void* context);

// Runs body(0) to body(count - 1). A thread mostly gets consecutive indexes.
template <class Body>
void parallel_for(i64 count, const Body& body) {
  run_tasks(count, [](const void* context, i64 index) { (*(const Body*)context)(index); }, &body);
}

// The same for cheap rows of `width` elements, which are shared out only when there are enough.
template <class Body>
void parallel_rows(i64 rows, i64 width, const Body& body) {
  const i64 tasks = divide_up(rows, std::max<i64>(1, 8192 / std::max<i64>(1, width)));
  parallel_for(tasks, [&](i64 task) {
    for (i64 row = rows * task / tasks, end = rows * (task + 1) / tasks; row < end; ++row)
      body(row);
  });
}

// A tensor of [tokens][heads][width], by its two strides.
struct Heads {
  void* data;
  i64 token_stride, head_stride;

  template <class T>
  T* at(i64 token, i64 head) const {
    return (T*)data + token * token_stride + head * head_stride;
  }
};

// An index that is data, or 0 if it is not below `count`. A kernel has no way to raise an error.
constexpr i64 bounded(i64 index, i64 count) {
  return (std::uint64_t)index < (std::uint64_t)count ? index : 0;
}

// How the first `tokens` of a step fall into rows.
struct QueryRows {
  const std::int32_t* starts;  // [room + 1]
  i64 room, tokens;

  // How many there are. What follows them is stale, and need not rise.
  i64 live() const {
    i64 row = 0;
    while (row < room && starts[row] >= 0 && starts[row] < tokens && starts[row] <= starts[row + 1])
      ++row;
    return row;
  }

  i64 stop(i64 row) const { return std::min<i64>(starts[row + 1], tokens); }
};

// The block of each token's recurrent state. They differ within a row that has drafts.
struct StateBlocks {
  const std::int32_t* numbers;
  i64 count;

  i64 operator[](i64 token) const { return bounded(numbers[token], count); }
};

// Each row's blocks of a cache that has `count` of them.
struct BlockTable {
  const std::int32_t* numbers;
  i64 stride, rows, columns, count;

  i64 at(i64 row, i64 column) const { return bounded(numbers[row * stride + column], count); }
};

// Floats that start on a cache line. Declare it thread_local, and it is allocated only to grow.
class Scratch {
 public:
  float* reserve(i64 count) {
#ifdef __SANITIZE_ADDRESS__
    // Room left from a larger call would hide an overflow.
    if ((i64)lines_.size() != divide_up(count, 16)) lines_ = std::vector<Line>();
#endif
    if ((i64)lines_.size() * 16 < count) lines_.resize(divide_up(count, 16));
    return (float*)lines_.data();
  }

 private:
  struct alignas(64) Line {
    float values[16];
  };
  std::vector<Line> lines_;
};

}  // namespace cairn
