// Norms, rotary embedding, gated activations and sums. Outputs without a stride are contiguous.
#include <cmath>

#include "gating.h"

namespace cairn {
namespace {

struct Norm {
  Heads x;
  const void* residual;  // Null, or contiguous. Then `total` gets x + residual.
  void* total;
  void* out;
  Type type;
  const void* scale;  // May be null.
  Type scale_type;
  i64 tokens, heads, width;
  double epsilon;
};

template <class T, class S>
void norm_row(const Norm& a, i64 row) {
  const T* x = a.x.at<T>(row / a.heads, row % a.heads);
  const i64 start = row * a.width;
  const auto input = [&](i64 at) {
    const Floats value = load(x + at, a.width - at);
    return a.residual ? value + load((const T*)a.residual + start + at, a.width - at) : value;
  };
  Floats squares = {};
  for (i64 at = 0; at < a.width; at += kLanes) {
    const Floats value = input(at);
    squares = fused(value, value, squares);
    if (a.residual) store((T*)a.total + start + at, value, a.width - at);
  }
  const float inverse = 1 / std::sqrt(sum_of(squares) / a.width + (float)a.epsilon);
  for (i64 at = 0; at < a.width; at += kLanes) {
    const Floats scale = a.scale ? load((const S*)a.scale + at, a.width - at) : splat(1);
    store((T*)a.out + start + at, input(at) * inverse * scale, a.width - at);
  }
}

void norm(const Norm& a) {
  with_type(a.type, [&](auto element) {
    with_type(a.scale_type, [&](auto scale) {
      parallel_rows(a.tokens * a.heads, a.width,
                    [&](i64 row) { norm_row<decltype(element), decltype(scale)>(a, row); });
    });
  });
}

struct Rotate {
  Heads x;
  const i64* positions;
  const void* angles;  // [table_rows][span]: cosines, then sines.
  void* out;
  Type type;
  i64 tokens, heads, width, table_rows, span, adjacent;
};

template <class T>
void rotate_head(const T* x, const T* angles, T* out, i64 half, bool adjacent) {
  for (i64 at = 0; at < half; at += kLanes) {
    const i64 left = std::min<i64>(kLanes, half - at);
    const Floats cos = load(angles + at, left), sin = load(angles + half + at, left);
    if (adjacent) {
      T real[kLanes] = {}, imaginary[kLanes] = {};
      for (i64 i = 0; i < left; ++i) real[i] = x[2 * (at + i)], imaginary[i] = x[2 * (at + i) + 1];
      const Floats re = load(real), im = load(imaginary);
      store(real, re * cos - im * sin);
      store(imaginary, re * sin + im * cos);
      for (i64 i = 0; i < left; ++i)
        out[2 * (at + i)] = real[i], out[2 * (at + i) + 1] = imaginary[i];
    } else {
      const Floats re = load(x + at, left), im = load(x + half + at, left);
      store(out + at, re * cos - im * sin, left);
      store(out + half + at, re * sin + im * cos, left);
    }
  }
}

void rotate(const Rotate& a) {
  with_type(a.type, [&](auto element) {
    using T = decltype(element);
    parallel_rows(a.tokens, a.heads * a.width, [&](i64 token) {
      const i64 position = std::clamp<i64>(a.positions[token], 0, a.table_rows - 1);
      for (i64 head = 0; head < a.heads; ++head) {
        const T* x = a.x.at<T>(token, head);
        T* out = (T*)a.out + (token * a.heads + head) * a.width;
        rotate_head(x, (const T*)a.angles + position * a.span, out, a.span / 2, a.adjacent);
        std::copy(x + a.span, x + a.width, out + a.span);
      }
    });
  });
}

CAIRN_INLINE Floats gelu_of(Floats x) {
  // (1 + tanh(y)) / 2 is sigmoid(2y).
  return x * sigmoid(1.59576912f * x * (1.0f + 0.044715f * x * x));
}

struct Gelu {
  const void* x;
  void* out;
  Type type;
  i64 rows, width;
};

void gelu(const Gelu& a) {
  with_type(a.type, [&](auto element) {
    using T = decltype(element);
    parallel_rows(a.rows, a.width, [&](i64 row) {
      for (i64 at = row * a.width, end = at + a.width; at < end; at += kLanes)
        store((T*)a.out + at, gelu_of(load((const T*)a.x + at, end - at)), end - at);
    });
  });
}

struct Gate {
  GatedRows rows;
  i64 gelu;
};

void gate(const Gate& a) {
  gate_rows(a.rows, [&](Floats control, Floats value) {
    return (a.gelu ? gelu_of(control) : control * sigmoid(control)) * value;
  });
}

struct Rows {
  void* data;
  i64 stride;
};

struct AddRows {
  Rows x, y, out;  // Without y, it is a copy.
  Type type;
  i64 rows, width;
};

void add_rows(const AddRows& a) {
  with_type(a.type, [&](auto element) {
    using T = decltype(element);
    parallel_rows(a.rows, a.width, [&](i64 row) {
      const auto row_of = [&](const Rows& rows) { return (T*)rows.data + row * rows.stride; };
      const T* x = row_of(a.x);
      T* out = row_of(a.out);
      if (!a.y.data) return (void)std::copy(x, x + a.width, out);
      const T* y = row_of(a.y);
      for (i64 at = 0, left = a.width; left > 0; at += kLanes, left -= kLanes)
        store(out + at, load(x + at, left) + load(y + at, left), left);
    });
  });
}

}  // namespace

CAIRN_KERNEL(add_rows, AddRows)
CAIRN_KERNEL(norm, Norm)
CAIRN_KERNEL(rotate, Rotate)
CAIRN_KERNEL(gelu, Gelu)
CAIRN_KERNEL(gate, Gate)

}  // namespace cairn
