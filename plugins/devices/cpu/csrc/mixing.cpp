// What surrounds a recurrence: the causal convolution, the gates and the gated norm.
#include <cmath>

#include "runtime.h"

namespace cairn {
namespace {

constexpr i64 kChannelsPerTask = 512;

struct Convolve {
  const void* x;
  i64 x_stride;
  const float* taps;  // [width][channels]
  const float* bias;  // May be null.
  void* windows;      // [blocks][width - 1][channels]
  i64 window_stride;
  void* out;
  Type type;
  StateBlocks blocks;
  QueryRows rows;
  i64 channels, width, silu;
};

template <class T>
void convolve_row(const Convolve& a, i64 row, i64 from, i64 to) {
  const i64 first = a.rows.starts[row], count = a.rows.stop(row) - first, past = a.width - 1;
  if (!count) return;
  T* const window = (T*)a.windows + a.blocks[first] * a.window_stride;
  // The window's tokens come before the row's.
  const auto input = [&](i64 at) {
    return at < past ? window + at * a.channels : (const T*)a.x + (first + at - past) * a.x_stride;
  };
  for (i64 token = 0; token < count; ++token)
    for (i64 c = from; c < to; c += kLanes) {
      Floats sum = a.bias ? load(a.bias + c) : Floats{};
      for (i64 tap = 0; tap < a.width; ++tap)
        sum = fused(load(a.taps + tap * a.channels + c), load(input(token + tap) + c), sum);
      store((T*)a.out + (first + token) * a.channels + c, a.silu ? sum * sigmoid(sum) : sum);
    }
  // The first token's block comes last, because the others read what it held.
  const i64 least = a.blocks[first] == a.blocks[first + count - 1] ? count : 1;
  for (i64 seen = count; seen >= least && a.blocks[first]; --seen) {
    T* const kept = (T*)a.windows + a.blocks[first + seen - 1] * a.window_stride;
    for (i64 at = 0; at < past; ++at)
      std::copy(input(seen + at) + from, input(seen + at) + to, kept + at * a.channels + from);
  }
}

void convolve(const Convolve& a) {
  const i64 rows = a.rows.live(), cuts = divide_up(a.channels, kChannelsPerTask);
  with_type(a.type, [&](auto element) {
    parallel_for(cuts * rows, [&](i64 task) {
      const i64 from = task / rows * kChannelsPerTask;
      convolve_row<decltype(element)>(a, task % rows, from,
                                      std::min(a.channels, from + kChannelsPerTask));
    });
  });
}

struct Gates {
  const void* forget;
  i64 forget_stride;
  const void* write;  // If it is null, the step is the strength.
  i64 write_stride;
  Type type;
  const float *rate, *bias;
  float *log_decay, *strength;
  i64 tokens, channels, heads;
  double floor, least_step, most_step, write_scale;  // A floor of 0 is none.
};

template <class T>
void gate_token(const Gates& a, i64 token) {
  for (i64 c = 0; c < a.channels; c += kLanes) {
    const i64 left = a.channels - c;
    const Floats x =
        load((const T*)a.forget + token * a.forget_stride + c, left) + load(a.bias + c, left);
    const Floats rate = load(a.rate + c, left);
    Floats step = {};
    if (a.floor == 0)
      step = -larger(splat(-a.most_step), -larger(splat(a.least_step), softplus(x)));
    store(a.log_decay + token * a.channels + c,
          a.floor == 0 ? -rate * step : (float)a.floor * sigmoid(rate * x), left);
    if (!a.write) store(a.strength + token * a.heads + c, step, left);
  }
  for (i64 head = 0; head < a.heads && a.write; head += kLanes) {
    const Floats x = load((const T*)a.write + token * a.write_stride + head, a.heads - head);
    store(a.strength + token * a.heads + head, (float)a.write_scale * sigmoid(x), a.heads - head);
  }
}

void gates(const Gates& a) {
  with_type(a.type, [&](auto element) {
    parallel_rows(a.tokens, 4 * a.channels,
                  [&](i64 token) { gate_token<decltype(element)>(a, token); });
  });
}

// The numbers are those of _GATINGS in recurrent.py.
enum class Gating : i64 { kSilu = 0, kSigmoid = 1, kSiluFirst = 2 };

struct GatedNorm {
  Heads x, gate, out;
  Type type;
  const float* scale;
  i64 scale_stride, tokens, heads, width;
  Gating gating;
  double epsilon;
};

template <class T>
void gate_head(const GatedNorm& a, i64 token, i64 head) {
  static thread_local Scratch scratch;
  float* const gated = scratch.reserve(a.width);
  Floats squares = {};
  for (i64 at = 0; at < a.width; at += kLanes) {
    const Floats x = load(a.x.at<T>(token, head) + at, a.width - at);
    const Floats gate = load(a.gate.at<T>(token, head) + at, a.width - at);
    const Floats product = x * sigmoid(gate) * (a.gating == Gating::kSigmoid ? splat(1) : gate);
    const Floats measured = a.gating == Gating::kSiluFirst ? product : x;
    squares = fused(measured, measured, squares);
    store(gated + at, product);
  }
  const float inverse = 1 / std::sqrt(sum_of(squares) / a.width + (float)a.epsilon);
  for (i64 at = 0; at < a.width; at += kLanes) {
    const Floats scale = load(a.scale + head * a.scale_stride + at, a.width - at);
    store(a.out.at<T>(token, head) + at, load(gated + at) * inverse * scale, a.width - at);
  }
}

void gated_norm(const GatedNorm& a) {
  with_type(a.type, [&](auto element) {
    parallel_rows(a.tokens * a.heads, 2 * a.width,
                  [&](i64 row) { gate_head<decltype(element)>(a, row / a.heads, row % a.heads); });
  });
}

}  // namespace

CAIRN_KERNEL(convolve, Convolve)
CAIRN_KERNEL(gates, Gates)
CAIRN_KERNEL(gated_norm, GatedNorm)

}  // namespace cairn
