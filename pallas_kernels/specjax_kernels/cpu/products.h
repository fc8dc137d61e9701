// A few rows against one strip of weights: in float32, or with integer dot products.
//
// Each is out of line, so that its loop has every register.
#pragma once

#include <type_traits>

#include "inputs.h"
#include "weights.h"

namespace specjax {

using StripSums = float[kStrip];

// Each row keeps a pointer in a register.
constexpr int kFloatRows = std::min(8, kAccumulators / kStripVectors);
// An integer tile also holds a word's two halves for each vector.
constexpr int kIntegerRows = std::min(8, kAccumulators / kStripVectors - 2);

template <class Element, int Rows>
__attribute__((noinline)) void strip_products(const Weights& w, int64_t strip, const float* const* in,
                                              StripSums* out, Prefetch ahead) {
  if constexpr (std::is_same_v<Element, Int4>) {
    const float* x[Rows];
    Floats sums[Rows][kStripVectors] = {};
    SPECJAX_UNROLL for (int r = 0; r < Rows; ++r) x[r] = in[r];
    GroupCursor group(w, strip);
    for (int64_t step = 0; step < w.steps; ++step, group.advance(), ahead.advance()) {
      Floats scale[kStripVectors], offset[kStripVectors];
      SPECJAX_UNROLL for (int v = 0; v < kStripVectors; ++v) {
        scale[v] = group.scale(v);
        offset[v] = -group.zero(v) * scale[v];
      }
      for (int stream = 0; stream < kStreams; ++stream) {
        const Word* words = w.strip(strip) + stream * w.stream_words() + step * kStrip;
        SPECJAX_UNROLL for (int line = 0; line < kStripPanels; ++line) {
          ahead.fetch(stream * w.stream_words() * sizeof(Word), line);
        }
        SPECJAX_UNROLL for (int part = 0; part < 8; ++part) {
          add_products(sums, x, step * kGroup + stream * 8 + part, [&](int v) {
            const Ints level = (Ints)(load<Words>(words + v * kLanes) >> 4 * part & 15);
            return fma(__builtin_convertvector(level, Floats), scale[v], offset[v]);
          });
        }
      }
    }
    std::memcpy(out, sums, sizeof sums);
  } else {
    float* rows[Rows];
    SPECJAX_UNROLL for (int r = 0; r < Rows; ++r) rows[r] = out[r];
    const Panels panels{w.strip(strip), w.steps, kStrip, kPanel, w.stream_words()};
    tile<Element, Rows, kStripPanels, kStreams>(in, panels, rows, 0, ahead);
  }
}

// dots[r][v] += the products of the bytes of `levels(v)` with those of row r's word of inputs
template <int Rows, class Levels>
SPECJAX_INLINE void add_dots(Ints (&dots)[Rows][kStripVectors], const RoundedGroup* const (&x)[Rows], int64_t group,
                             int word, Levels levels) {
  Words held[kStripVectors];
  SPECJAX_UNROLL for (int v = 0; v < kStripVectors; ++v) held[v] = levels(v);
  SPECJAX_UNROLL for (int r = 0; r < Rows; ++r) {
    const Words inputs = x[r][group].levels[word] - Words{};
    SPECJAX_UNROLL for (int v = 0; v < kStripVectors; ++v) dots[r][v] = add_dot(dots[r][v], held[v], inputs);
  }
}

template <class Element, int Rows>
__attribute__((noinline)) void strip_products(const Weights& w, int64_t strip, const RoundedGroup* const* in,
                                              StripSums* out, Prefetch ahead) {
  constexpr bool kInt4 = std::is_same_v<Element, Int4>;
  constexpr int kSteps = kGroup / (kStreams * kPerWord<Element>);  // in a group
  // Where a dot product takes only nibbles, an int8 group is run twice: its low halves, then its high ones.
  constexpr int kPlanes = kInt4 || kDotTakesBytes ? 1 : 2;
  const int64_t stream_words = w.stream_words();
  const RoundedGroup* x[Rows];
  SPECJAX_UNROLL for (int r = 0; r < Rows; ++r) x[r] = in[r];
  std::fill_n(out[0], Rows * kStrip, 0.f);
  GroupCursor cursor(w, strip);
  const Word* first = w.strip(strip);
  for (int64_t group = 0; group < w.steps / kSteps; ++group, first += kSteps * kStrip) {
    SPECJAX_UNROLL for (int plane = 0; plane < kPlanes; ++plane) {
      Ints dots[Rows][kStripVectors] = {};
      SPECJAX_UNROLL for (int word = 0; word < kSteps * kStreams; ++word) {
        const int stream = word % kStreams;
        const Word* words = first + stream * stream_words + word / kStreams * kStrip;
        if (plane == 0) {
          SPECJAX_UNROLL for (int line = 0; line < kStripPanels; ++line) {
            ahead.fetch(stream * stream_words * sizeof(Word), line);
          }
          if (stream == kStreams - 1) ahead.advance();
        }
        SPECJAX_UNROLL for (int half = 0; half < (kInt4 ? 2 : 1); ++half) {
          add_dots(dots, x, group, kInt4 ? 2 * word + half : word, [&](int v) {
            // The top bit makes an int8 level unsigned, with a zero of 128.
            const Words levels = load<Words>(words + v * kLanes) ^ (kInt4 ? 0 : 0x80808080u);
            return !kInt4 && kDotTakesBytes ? levels : levels >> 4 * (half + plane) & 0x0F0F0F0Fu;
          });
        }
      }
      SPECJAX_UNROLL for (int v = 0; v < kStripVectors; ++v) {
        const Floats scale = kInt4 ? cursor.scale(v) : splat(plane ? 16.f : 1.f);
        const Floats zero = kInt4 ? cursor.zero(v) : splat(128.f);
        SPECJAX_UNROLL for (int r = 0; r < Rows; ++r) {
          Floats sum = __builtin_convertvector(dot_total(dots[r][v]), Floats) * x[r][group].scale;
          if (plane == 0) sum = fma(zero, splat(x[r][group].minus_sum), sum);
          store(out[r] + v * kLanes, fma(sum, scale, load<Floats>(out[r] + v * kLanes)));
        }
      }
    }
    if constexpr (kInt4) cursor.advance();
  }
}

}  // namespace specjax
