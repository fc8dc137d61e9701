// The MLP's activation. XLA would compute dead rows too, on threads of its own that compete with the team's.
#pragma once

#include "simd.h"
#include "threads.h"

namespace specjax {

struct Swiglu {
  const float* gate_up;  // [rows][2][size]
  const bool* live;      // [rows]; a dead row gives zeros
  float* out;            // [rows][size]
  int64_t rows, size;
};

SPECJAX_INLINE void swiglu_lanes(const float* gates, const float* ups, float* out, int64_t lanes) {
  Floats gate{}, up{};
  std::memcpy(&gate, gates, lanes * sizeof(float));
  std::memcpy(&up, ups, lanes * sizeof(float));
  const Floats result = gate / (1.f + exp2(-maximum(splat(-127.f), gate * 1.44269504f))) * up;
  std::memcpy(out, &result, lanes * sizeof(float));
}

inline void swiglu(const Swiglu& s, Team& team) {
  team.share(s.rows, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      const float *gates = s.gate_up + 2 * row * s.size, *ups = gates + s.size;
      float* out = s.out + row * s.size;
      if (!s.live[row]) {
        std::fill_n(out, s.size, 0.f);
        continue;
      }
      int64_t at = 0;
      for (; at + kLanes <= s.size; at += kLanes) swiglu_lanes(gates + at, ups + at, out + at, kLanes);
      if (at < s.size) swiglu_lanes(gates + at, ups + at, out + at, s.size - at);
    }
  });
}

}  // namespace specjax
