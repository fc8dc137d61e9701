// The inner product loop that matmul and attention share: a few float32 rows against panels.
//
// A panel holds 16 output columns as [steps][16] words. Each output is one chain of multiply-adds in
// order of depth, whatever the tile's shape, so a row's result does not depend on its neighbours.
#pragma once

#include <algorithm>
#include <cstdint>

#include "simd.h"

namespace specjax {

constexpr int kPanel = 16;  // columns
constexpr int kLine = 64;   // bytes in a cache line, and in one step of a panel
constexpr int kVectorsPerPanel = kPanel / kLanes;
constexpr int kTileRows = std::min(6, kAccumulators / kVectorsPerPanel);

template <class Element>
constexpr int kPerWord = sizeof(Word) / sizeof(Element);

// Memory to pull towards the cache during a tile: `stride` bytes further at each step.
struct Prefetch {
  const char* from;
  int64_t stride;
  SPECJAX_INLINE void fetch(int64_t offset, int line) const { __builtin_prefetch(from + offset + line * kLine); }
  SPECJAX_INLINE void advance() { from += stride; }
};

// One element of each word.
template <class Element>
SPECJAX_INLINE Floats unpack(const Word* from, int part) {
  const Words words = load<Words>(from);
  if constexpr (kPerWord<Element> == 1) return (Floats)words;
  if constexpr (kPerWord<Element> == 4) {
    return __builtin_convertvector((Ints)(words << (24 - 8 * part)) >> 24, Floats);
  }
  return (Floats)(part == 0 ? words << 16 : words & 0xFFFF0000u);
}

// sums[r][v] += x[r][depth] * weight(v)
template <int Rows, int Vectors, class Weight>
SPECJAX_INLINE void add_products(Floats (&sums)[Rows][Vectors], const float* const (&x)[Rows], int64_t depth,
                                 Weight weight) {
  // Hold the shorter side in registers and stream the other past it.
  if constexpr (Vectors <= Rows) {
    Floats held[Vectors];
    SPECJAX_UNROLL for (int v = 0; v < Vectors; ++v) held[v] = weight(v);
    SPECJAX_UNROLL for (int r = 0; r < Rows; ++r) {
      const Floats input = splat(x[r][depth]);
      SPECJAX_UNROLL for (int v = 0; v < Vectors; ++v) sums[r][v] = fma(input, held[v], sums[r][v]);
    }
  } else {
    Floats held[Rows];
    SPECJAX_UNROLL for (int r = 0; r < Rows; ++r) held[r] = splat(x[r][depth]);
    SPECJAX_UNROLL for (int v = 0; v < Vectors; ++v) {
      const Floats column = weight(v);
      SPECJAX_UNROLL for (int r = 0; r < Rows; ++r) sums[r][v] = fma(held[r], column, sums[r][v]);
    }
  }
}

// A panel's depth is dealt to the streams a step at a time.
struct Panels {
  const Word* first;
  int64_t steps;
  int64_t step_words, panel_words, stream_words;  // from one to the next
};

// out[r][column + c] = sum over k of in[r][k] * weights[k][c], for `Count` panels in a row.
template <class Element, int Rows, int Count, int Streams, class Ahead>
SPECJAX_INLINE void tile(const float* const* in, Panels weights, float* const* out, int64_t column,
                         Ahead ahead) {
  constexpr int Vectors = Count * kVectorsPerPanel;
  const float* x[Rows];
  Floats sums[Rows][Vectors];
  SPECJAX_UNROLL for (int r = 0; r < Rows; ++r) {
    x[r] = in[r];
    SPECJAX_UNROLL for (int v = 0; v < Vectors; ++v) sums[r][v] = Floats{};
  }
  int64_t depth = 0;
  const Word* const end = weights.first + weights.steps * weights.step_words;
  for (const Word* step = weights.first; step < end; step += weights.step_words) {
    SPECJAX_UNROLL for (int stream = 0; stream < Streams; ++stream) {
      const Word* words = step + stream * weights.stream_words;
      SPECJAX_UNROLL for (int line = 0; line < Count; ++line) {
        ahead.fetch(stream * weights.stream_words * sizeof(Word), line);
      }
      SPECJAX_UNROLL for (int part = 0; part < kPerWord<Element>; ++part) {
        if (part) asm("" : "+r"(words));  // Reload the words: keeping them would spill an accumulator.
        add_products(sums, x, depth++, [&](int v) {
          const int64_t offset = v / kVectorsPerPanel * weights.panel_words + v % kVectorsPerPanel * kLanes;
          return unpack<Element>(words + offset, part);
        });
      }
    }
    ahead.advance();
  }
  SPECJAX_UNROLL for (int r = 0; r < Rows; ++r) {
    SPECJAX_UNROLL for (int v = 0; v < Vectors; ++v) store(out[r] + column + v * kLanes, sums[r][v]);
  }
}

// Calls `body` with a run-time row count, from 1 to kTileRows, as a compile-time constant.
template <int Rows = kTileRows, class Body>
SPECJAX_INLINE void with_rows(int rows, Body body) {
  if (rows == Rows) return body(std::integral_constant<int, Rows>{});
  if constexpr (Rows > 1) with_rows<Rows - 1>(rows, body);
}

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

}  // namespace specjax
