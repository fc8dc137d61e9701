// Rounds a packed matrix to int8 or int4, by the rule of `quantize` in quantized.py. A lane is a column.
#pragma once

#include <vector>

#include "threads.h"
#include "weights.h"

namespace specjax {

struct Quantize {
  Weights from, to;      // the arrays of `to` are written
  int bits;
  const float* factors;  // an int4 group's scale is the best of these multiples of the one that just covers it
  int64_t factor_count;
};

struct Grid {
  Floats scale, zero;

  SPECJAX_INLINE Floats level(Floats scaled) const { return clamp(nearest(scaled) + zero, 0.f, 15.f); }
};

inline Grid best_grid(const Quantize& q, const std::vector<Floats>& group, Floats low, Floats high, Floats poison) {
  Floats covering = q.to.zeros ? (high - low) / 15.f : (high > -low ? high : low) / -8.f;
  covering = (maximum(covering, -covering) < 1e-30f ? splat(1e-30f) : covering) + poison;
  Grid best{};
  Floats least{};
  for (int64_t i = 0; i < q.factor_count; ++i) {
    const Floats scale = (Floats)(round_to_bfloat16(covering * q.factors[i]) << 16), inverse = 1.f / scale;
    const Grid grid{scale, q.to.zeros ? clamp(nearest(-low * inverse), 0.f, 15.f) : splat(8.f)};
    Floats error{};
    for (const Floats weight : group) {
      const Floats off = fma(grid.level(weight * inverse) - grid.zero, scale, -weight);
      error = fma(off, off, error);
    }
    const Ints better = (error < least) | (i == 0 ? -1 : 0);
    best = {better ? scale : best.scale, better ? grid.zero : best.zero};
    least = better ? error : least;
  }
  return best;
}

// Rounds one group of one vector of columns.
inline void quantize_group(const Quantize& q, const std::vector<Floats>& group, int64_t strip, int64_t index, int v) {
  Floats low{}, high{}, poison{};
  for (const Floats weight : group) {
    low = -maximum(-low, -weight);
    high = maximum(high, weight);
    poison += weight - weight;
  }
  const int64_t at = (strip * q.to.groups + index) * kStrip + v * kLanes, per_word = 32 / q.bits;
  const Grid grid = q.bits == 4 ? best_grid(q, group, low, high, poison)
                                : Grid{maximum(splat(1e-30f), maximum(high, -low)) / 127.f + poison, Floats{}};
  if (q.bits == 8) store((float*)q.to.scales + at, grid.scale);
  for (int lane = 0; q.bits == 4 && lane < kLanes; ++lane) {
    ((Bfloat16*)q.to.scales)[at + lane] = ((Words)grid.scale)[lane] >> 16;
    if (q.to.zeros) ((uint8_t*)q.to.zeros)[at + lane] = __builtin_convertvector(grid.zero, Ints)[lane];
  }
  for (size_t depth = 0; depth < group.size(); depth += per_word) {
    Words levels{};
    for (int part = 0; part < per_word; ++part) {
      const Floats scaled = group[depth + part] / grid.scale;
      const Ints level = __builtin_convertvector(q.bits == 4 ? grid.level(scaled) : nearest(scaled), Ints);
      levels |= ((Words)level & ((1u << q.bits) - 1)) << (part * q.bits);
    }
    const int64_t word = (index * group.size() + depth) / per_word;
    const Word* to = q.to.strip(strip) + word % kStreams * q.to.stream_words() + word / kStreams * kStrip;
    store(const_cast<Word*>(to) + v * kLanes, levels);
  }
}

template <class Element>
void quantize(const Quantize& q, Team& team) {
  team.share(q.to.strips, [&](int64_t begin, int64_t end) {
    std::vector<Floats> group(q.to.steps * kStreams * 32 / q.bits / q.to.groups);
    for (int64_t strip = begin; strip < end; ++strip) {
      for (int64_t index = 0; index < q.to.groups; ++index) {
        for (int v = 0; v < kStripVectors; ++v) {
          for (size_t i = 0; i < group.size(); ++i) {
            const size_t depth = index * group.size() + i, word = depth / kPerWord<Element>;
            const Word* from = q.from.strip(strip) + word % kStreams * q.from.stream_words() + word / kStreams * kStrip;
            const bool is_padding = int64_t(word / kStreams) >= q.from.steps;
            group[i] = is_padding ? Floats{} : unpack<Element>(from + v * kLanes, depth % kPerWord<Element>);
          }
          quantize_group(q, group, strip, index, v);
        }
      }
    }
  });
}

}  // namespace specjax
