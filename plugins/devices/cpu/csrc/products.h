// Matrix products with packed weights.
//
// A weight is stored as panels of kPanel output columns, with k padded to kDepth and the columns to
// kGroup. A panel is [k][column]. In bf16 it is [k / 2][column][2], so that a word holds two
// neighbours in k. In int8 it is [k / 4][column][4], with k padded to kInt8Depth and 128 added to
// each byte. groups.h has the panels of weights whose scales change along k.
//
// Every output is summed in fp32 or int32 in order of k, whatever the number of rows or threads. A
// row's result therefore does not depend on the batch that it is in.
#pragma once

#include "runtime.h"

namespace cairn {

constexpr int kPanel = 2 * kLanes;
// These are GROUP, DEPTH and INT8_DEPTH in _panels.py.
constexpr int kGroup = 64, kDepth = 32, kInt8Depth = 64;

// What int8 weights mean, and how their inputs become int8 too.
struct Scaling {
  const float* scales;               // One for each column.
  const std::int32_t* offsets;       // Null, or what is added to each column's sum.
  i64 mixing;                        // The width of a Hadamard transform that comes first.
  double input_scale, input_offset;  // A scale of 0 gives each row its own.
};

struct Product {
  const void* x;
  Type x_type;
  i64 x_stride;
  const void* weight;  // One matrix, or a stack of them.
  Type weight_type;
  i64 columns, depth;
  const void* bias;  // Null, or of x's type.
  void* out;
  Type out_type;
  i64 out_stride;
  Scaling scaling;
};

// Rows that meet one matrix of the stack. The offsets are in elements.
struct Part {
  i64 matrix, rows, x_offset, out_offset;
};

// For a stack whose matrices each have `counts` consecutive rows, of `rows` in all.
std::vector<Part> counted_parts(const Product& product, const i64* counts, i64 matrices, i64 rows);

void multiply_parts(const Product& product, const Part* parts, i64 count);
void multiply_int8_parts(const Product& product, const Part* parts, i64 count);

}  // namespace cairn
