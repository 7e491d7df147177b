// The loop that the gated activations share.
#pragma once

#include "runtime.h"

namespace cairn {

struct GatedRows {
  const void* x;  // Contiguous [rows][2 * width]: the controls, and then the values.
  void* out;
  Type type;
  i64 rows, width;
};

// out = activate(control, value).
template <class Activate>
void gate_rows(const GatedRows& a, Activate activate) {
  with_type(a.type, [&](auto element) {
    using T = decltype(element);
    parallel_rows(a.rows, 2 * a.width, [&](i64 row) {
      const T* x = (const T*)a.x + 2 * row * a.width;
      for (i64 at = 0; at < a.width; at += kLanes) {
        const i64 left = a.width - at;
        store((T*)a.out + row * a.width + at,
              activate(load(x + at, left), load(x + a.width + at, left)), left);
      }
    });
  });
}

}  // namespace cairn
