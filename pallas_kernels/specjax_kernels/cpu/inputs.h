// What happens to a row before it meets the weights: a norm or the MLP's activation, and rounding to int8.
//
// As separate XLA operations these would cost more than their arithmetic, and would run on dead rows too.
#pragma once

#include <cmath>
#include <type_traits>

#include "dots.h"
#include "weights.h"

namespace specjax {

// Calls body(at, lanes) over [0, size) in vectors. The last may be short; for the others, `lanes` is a constant.
template <class Body>
SPECJAX_INLINE void for_vectors(int64_t size, Body body) {
  int64_t at = 0;
  for (; at + kLanes <= size; at += kLanes) body(at, std::integral_constant<int64_t, kLanes>{});
  if (at < size) body(at, size - at);
}

inline void rms_norm(const float* x, const float* scale, float eps, float* out, int64_t size) {
  Floats squares{};
  for_vectors(size, [&](int64_t at, auto lanes) {
    const Floats value = load_some(x + at, lanes);
    squares = fma(value, value, squares);
  });
  const float inverse = 1 / std::sqrt(sum_of_lanes(squares) / size + eps);
  for_vectors(size, [&](int64_t at, auto lanes) {
    store_some(out + at, load_some(x + at, lanes) * inverse * load_some(scale + at, lanes), lanes);
  });
}

inline void swiglu(const float* gate_up, float* out, int64_t size) {
  for_vectors(size, [&](int64_t at, auto lanes) {
    const Floats gate = load_some(gate_up + at, lanes), up = load_some(gate_up + size + at, lanes);
    store_some(out + at, gate / (1.f + exp2(-maximum(splat(-127.f), gate * 1.44269504f))) * up, lanes);
  });
}

// A group of inputs rounded to int8, in the order in which a word of weights gives up its levels.
struct RoundedGroup {
  Word levels[kGroup / 4];
  float scale;
  float minus_sum;  // of the levels, which is what a zero point multiplies
};

template <class Element>
void round_inputs(const float* x, RoundedGroup* out, int64_t groups) {
  constexpr bool kInt4 = std::is_same_v<Element, Int4>;
  for (const RoundedGroup* end = out + groups; out < end; ++out, x += kGroup) {
    Floats largest{}, sum{};
    SPECJAX_UNROLL for (int at = 0; at < kGroup; at += kLanes) {
      largest = maximum(largest, maximum(load<Floats>(x + at), -load<Floats>(x + at)));
    }
    const float scale = std::max(largest_lane(largest), 1e-30f) / (kInt4 ? 127 : kMostByteInput), inverse = 1 / scale;
    Words bytes[kGroup / kLanes];
    SPECJAX_UNROLL for (int at = 0; at < kGroup; at += kLanes) {
      const Floats level = nearest(load<Floats>(x + at) * inverse);
      bytes[at / kLanes] = (Words) __builtin_convertvector(level, Ints);
      sum += level;
    }
    // A word of int4 gives the low halves of its bytes first, and those are the even inputs.
    uint8_t* levels = reinterpret_cast<uint8_t*>(out->levels);
    _Pragma("GCC unroll 32") for (int i = 0; i < kGroup; ++i) {
      levels[kInt4 ? i / 8 * 8 + i % 2 * 4 + i % 8 / 2 : i] = reinterpret_cast<Word*>(bytes)[i];
    }
    out->scale = scale;
    out->minus_sum = -sum_of_lanes(sum);
  }
}

}  // namespace specjax
