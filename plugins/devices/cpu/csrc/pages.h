// The paged cache.
//
// A block holds 16 tokens: keys as [head][width][token] and values as [head][token][width]. Both
// products of attention then broadcast one number across 16 contiguous ones.
#pragma once

#include "strips.h"

namespace cairn {

constexpr int kBlock = kStrip;  // It is BLOCK in attention.py.

struct Pages {
  void* keys;
  void* values;
  i64 key_block_stride, value_block_stride;
  Type type;  // The model's, even if the cache is in int8.
  i64 heads, key_width, value_width;
};

// Where a step's rows lie in the pages.
struct PagedRows : QueryRows {
  BlockTable blocks;
  const std::int32_t* lengths;

  i64 length(i64 row) const { return std::clamp<i64>(lengths[row], 0, blocks.columns * kBlock); }
};

}  // namespace cairn
