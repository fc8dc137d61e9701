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
constexpr int kIntegerRows = std::clamp(kAccumulators / kStripVectors - 2, 1, 8);

// Sums a few levels at a time, and then scales the sum. That takes fewer operations than scaling each level, and
// the short sums do not wait for one another.
template <class Element, int Rows, bool HasZeros>
__attribute__((noinline)) void scaled_products(const Weights& w, int64_t strip, const float* const* in,
                                               StripSums* out, Prefetch ahead) {
  constexpr int kParts = kPerWord<Element>, kWords = kGroup / kParts, kSummed = 16 / kParts;  // words
  const int64_t stream_words = w.stream_words();
  const float* x[Rows];
  SPECJAX_UNROLL for (int r = 0; r < Rows; ++r) x[r] = in[r];
  Floats sums[Rows][kStripVectors] = {};
  GroupCursor<Element> group(w, strip);
  const Word* first = w.strip(strip);
  for (int64_t at = 0; at < w.steps * kStreams * kParts; at += kGroup, first += kGroupSteps<Element> * kStrip) {
    Floats scale[kStripVectors], offset[kStripVectors];
    SPECJAX_UNROLL for (int v = 0; v < kStripVectors; ++v) {
      scale[v] = group.scale(v);
      if constexpr (HasZeros) offset[v] = 8.f - group.zero(v);
    }
    for (int start = 0; start < kWords; start += kSummed) {
      Floats few[Rows][kStripVectors] = {};
      for (int word = start; word < start + kSummed; ++word) {
        const int stream = word % kStreams;
        const Word* words = first + stream * stream_words + word / kStreams * kStrip;
        SPECJAX_UNROLL for (int line = 0; line < kStripPanels; ++line) {
          ahead.fetch(stream * stream_words * sizeof(Word), line);
        }
        if (stream == kStreams - 1) ahead.advance();
        SPECJAX_UNROLL for (int part = 0; part < kParts; ++part) {
          add_products(few, x, at + word * kParts + part, [&](int v) {
            const Floats value = level<Element>(load<Words>(words + v * kLanes), part);
            return HasZeros ? value + offset[v] : value;
          });
        }
      }
      SPECJAX_UNROLL for (int r = 0; r < Rows; ++r) {
        SPECJAX_UNROLL for (int v = 0; v < kStripVectors; ++v) sums[r][v] = fma(few[r][v], scale[v], sums[r][v]);
      }
    }
    group.advance();
  }
  std::memcpy(out, sums, sizeof sums);
}

template <class Element, int Rows>
__attribute__((noinline)) void strip_products(const Weights& w, int64_t strip, const float* const* in,
                                              StripSums* out, Prefetch ahead) {
  if constexpr (std::is_same_v<Element, Int4>) {
    (w.zeros ? scaled_products<Int4, Rows, true> : scaled_products<Int4, Rows, false>)(w, strip, in, out, ahead);
  } else if constexpr (std::is_same_v<Element, Fp8>) {
    scaled_products<Fp8, Rows, false>(w, strip, in, out, ahead);
  } else {
    float* rows[Rows];
    SPECJAX_UNROLL for (int r = 0; r < Rows; ++r) rows[r] = out[r];
    const Panels panels{w.strip(strip), w.steps, kStrip, kPanel, w.stream_words()};
    tile<Element, Rows, kStripPanels, kStreams>(in, panels, rows, 0, ahead);
  }
}

template <class Element, int Rows>
__attribute__((noinline)) void strip_products(const Weights& w, int64_t strip, const RoundedGroup* const* in,
                                              StripSums* out, Prefetch ahead) {
  constexpr bool kInt4 = std::is_same_v<Element, Int4>;
  constexpr int kHalves = kInt4 ? 2 : 1, kSteps = kGroupSteps<Element>;
  const int64_t stream_words = w.stream_words();
  const RoundedGroup* x[Rows];
  SPECJAX_UNROLL for (int r = 0; r < Rows; ++r) x[r] = in[r];
  Floats sums[Rows][kStripVectors] = {};
  GroupCursor<Int4> cursor(w, strip);
  const Word* first = w.strip(strip);
  for (int64_t group = 0; group < w.steps / kSteps; ++group, first += kSteps * kStrip) {
    Ints dots[Rows][kStripVectors] = {};
    SPECJAX_UNROLL for (int word = 0; word < kSteps * kStreams; ++word) {
      const int stream = word % kStreams;
      const Word* words = first + stream * stream_words + word / kStreams * kStrip;
      SPECJAX_UNROLL for (int line = 0; line < kStripPanels; ++line) {
        ahead.fetch(stream * stream_words * sizeof(Word), line);
      }
      if (stream == kStreams - 1) ahead.advance();
      SPECJAX_UNROLL for (int half = 0; half < kHalves; ++half) {
        Words levels[kStripVectors];
        SPECJAX_UNROLL for (int v = 0; v < kStripVectors; ++v) {
          const Words stored = load<Words>(words + v * kLanes);
          levels[v] = kInt4 ? stored >> 4 * half & 0x0F0F0F0Fu : stored ^ kByteZero * 0x01010101u;
        }
        SPECJAX_UNROLL for (int r = 0; r < Rows; ++r) {
          const Words inputs = x[r][group].levels[kHalves * word + half] - Words{};
          SPECJAX_UNROLL for (int v = 0; v < kStripVectors; ++v) {
            dots[r][v] = kInt4 ? add_nibbles(dots[r][v], levels[v], inputs) : add_bytes(dots[r][v], levels[v], inputs);
          }
        }
      }
    }
    SPECJAX_UNROLL for (int v = 0; v < kStripVectors; ++v) {
      const Floats scale = kInt4 ? cursor.scale(v) : Floats{}, zero = kInt4 ? cursor.zero(v) : splat(kByteZero);
      SPECJAX_UNROLL for (int r = 0; r < Rows; ++r) {
        const Floats dot = __builtin_convertvector(kInt4 ? nibble_total(dots[r][v]) : dots[r][v], Floats);
        const Floats centred = fma(zero, splat(x[r][group].minus_sum), dot), step = splat(x[r][group].scale);
        sums[r][v] = kInt4 ? fma(centred * step, scale, sums[r][v]) : fma(centred, step, sums[r][v]);
      }
    }
    if constexpr (kInt4) cursor.advance();
  }
  std::memcpy(out, sums, sizeof sums);
}

}  // namespace specjax
