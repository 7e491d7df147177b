// DeepSeek V4's residual streams, activation, rotation and compression.
#include <cmath>

#include "entries.h"
#include "gating.h"

namespace cairn {
namespace {

// Contiguous [tokens][count][width].
struct Streams {
  const void* data;
  Type type;
  i64 tokens, count, width;

  template <class T>
  const T* at(i64 token, i64 stream) const {
    return (const T*)data + (token * count + stream) * width;
  }
};

struct StreamWeights {
  Streams streams;
  const float *projected, *scales, *biases;
  float* out;
  i64 weights, rounds;
  double norm_epsilon, epsilon;
};

// Divides each of `count` lines of a square, which are `apart`, by its sum plus `epsilon`.
void normalize(float* square, i64 count, i64 apart, i64 step, float epsilon) {
  for (float* line = square; line < square + count * apart; line += apart) {
    float sum = 0;
    for (i64 at = 0; at < count; ++at) sum += line[at * step];
    for (i64 at = 0; at < count; ++at) line[at * step] /= sum + epsilon;
  }
}

template <class T>
void weigh_token(const StreamWeights& a, i64 token) {
  const i64 count = a.streams.count, size = count * a.streams.width;
  Floats squares = {};
  for (i64 at = 0; at < size; at += kLanes) {
    const Floats x = load(a.streams.at<T>(token, 0) + at, size - at);
    squares = fused(x, x, squares);
  }
  const float factor = 1 / std::sqrt(sum_of(squares) / size + (float)a.norm_epsilon);
  float* const out = a.out + token * a.weights;
  for (i64 at = 0; at < a.weights; ++at) {
    out[at] = a.projected[token * a.weights + at] * factor * a.scales[at] + a.biases[at];
    if (at >= 2 * count) continue;
    const float share = 1 / (1 + std::exp(-out[at]));
    out[at] = at < count ? share + (float)a.epsilon : 2 * share;
  }
  if (a.weights == count) return;
  float* const carry = out + 2 * count;
  for (float* row = carry; row < carry + count * count; row += count) {
    const float top = *std::max_element(row, row + count);
    for (i64 at = 0; at < count; ++at) row[at] = std::exp(row[at] - top);
  }
  normalize(carry, count, count, 1, 0);
  for (i64 at = 0; at < count * count; ++at) carry[at] += (float)a.epsilon;
  for (i64 round = 0; round < a.rounds; ++round) {
    if (round) normalize(carry, count, count, 1, a.epsilon);
    normalize(carry, count, 1, count, a.epsilon);
  }
}

void stream_weights(const StreamWeights& a) {
  with_type(a.streams.type, [&](auto element) {
    parallel_rows(a.streams.tokens, a.streams.count * a.streams.width,
                  [&](i64 token) { weigh_token<decltype(element)>(a, token); });
  });
}

// Reads the streams into one vector, or with an `update` writes the next streams.
struct MixStreams {
  Streams streams;
  const void* update;
  const float* weights;
  i64 weights_stride;
  void* out;
};

void mix_streams(const MixStreams& a) {
  const i64 count = a.streams.count, width = a.streams.width, outputs = a.update ? count : 1;
  with_type(a.streams.type, [&](auto element) {
    using T = decltype(element);
    parallel_rows(a.streams.tokens * outputs, count * width / 4, [&](i64 row) {
      const i64 token = row / outputs, to = row % outputs;
      const float* weights = a.weights + token * a.weights_stride;
      const float* shares = a.update ? weights + 2 * count + to : weights;
      for (i64 at = 0; at < width; at += kLanes) {
        Floats sum = {};
        if (a.update)
          sum = weights[count + to] * load((const T*)a.update + token * width + at, width - at);
        for (i64 from = 0; from < count; ++from)
          sum = fused(splat(shares[from * outputs]),
                      load(a.streams.at<T>(token, from) + at, width - at), sum);
        store((T*)a.out + row * width + at, sum, width - at);
      }
    });
  });
}

struct LimitedGate {
  GatedRows rows;
  double limit;
};

void limited_gate(const LimitedGate& a) {
  const Floats limit = splat(a.limit);
  const auto capped = [&](Floats x) { return x > limit ? limit : x; };
  gate_rows(a.rows, [&](Floats control, Floats value) {
    control = capped(control);
    return control * sigmoid(control) * -capped(-capped(value));
  });
}

struct TurnEnds {
  Heads ends;
  const i64* positions;
  const float* angles;  // [places][span]
  Type type;
  i64 tokens, heads, places, span, earlier, undo;
};

void turn_ends(const TurnEnds& a) {
  with_type(a.type, [&](auto element) {
    using T = decltype(element);
    parallel_rows(a.tokens, 2 * a.heads * a.span, [&](i64 token) {
      static thread_local Scratch scratch;
      float* const x = scratch.reserve(a.span + kLanes);
      const i64 place = std::min(std::max(a.positions[token], a.earlier) - a.earlier, a.places - 1);
      const float *cos = a.angles + place * a.span, *sin = cos + a.span / 2;
      for (i64 head = 0; head < a.heads; ++head) {
        T* const end = a.ends.at<T>(token, head);
        convert(end, x, a.span);
        for (i64 pair = 0; pair < a.span / 2; ++pair) {
          const float real = x[2 * pair], imaginary = x[2 * pair + 1];
          const float turn = a.undo ? -sin[pair] : sin[pair];
          x[2 * pair] = real * cos[pair] - imaginary * turn;
          x[2 * pair + 1] = real * turn + imaginary * cos[pair];
        }
        for (i64 at = 0; at < a.span; at += kLanes) store(end + at, load(x + at), a.span - at);
      }
    });
  });
}

struct PoolStates {
  Entries states;
  const float* biases;  // [rate][states.width / 2]
  void* out;            // Contiguous [tokens][width].
  Type type;
  i64 tokens, width, rate, overlaps;
};

template <class T>
void pool_token(const PoolStates& a, i64 token) {
  T* const out = (T*)a.out + token * a.width;
  const i64 seen = a.states.visible(token), wide = a.states.width / 2;
  if (!seen || seen % a.rate) return (void)std::fill_n(out, a.width, T{});
  struct Term {
    const T* values;
    const float* biases;
  };
  std::vector<Term> terms;
  for (i64 at = std::max<i64>(0, seen - a.rate * (1 + a.overlaps)); at < seen; ++at) {
    const i64 half = a.overlaps && at >= seen - a.rate ? a.width : 0;
    terms.push_back({a.states.at<T>(token, at) + half, a.biases + at % a.rate * wide + half});
  }
  for (i64 at = 0; at < a.width; at += kLanes) {
    const i64 left = a.width - at;
    const auto score = [&](const Term& term) {
      return load(term.values + wide + at, left) + load(term.biases + at, left);
    };
    Floats peak = splat(-kInfinity), mass = {}, sum = {};
    for (const Term& term : terms) peak = larger(score(term), peak);
    for (const Term& term : terms) {
      const Floats share = exp(score(term) - peak);
      mass += share;
      sum = fused(share, load(term.values + at, left), sum);
    }
    store(out + at, sum / mass, left);
  }
}

void pool_states(const PoolStates& a) {
  with_type(a.type, [&](auto element) {
    parallel_rows(a.tokens, 4 * a.width,
                  [&](i64 token) { pool_token<decltype(element)>(a, token); });
  });
}

}  // namespace

CAIRN_KERNEL(stream_weights, StreamWeights)
CAIRN_KERNEL(mix_streams, MixStreams)
CAIRN_KERNEL(limited_gate, LimitedGate)
CAIRN_KERNEL(turn_ends, TurnEnds)
CAIRN_KERNEL(pool_states, PoolStates)

}  // namespace cairn
