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
};

template <class Element, int Half>
SPECJAX_INLINE Floats unpack(const Word* from) {
  const Words words = load<Words>(from);
  if constexpr (kPerWord<Element> == 1) return (Floats)words;
  return (Floats)(Half == 0 ? words << 16 : words & 0xFFFF0000u);
}

template <class Element, int Half, int Rows, int Vectors>
SPECJAX_INLINE void add_products(Floats (&sums)[Rows][Vectors], const float* const (&x)[Rows], int64_t depth,
                                 const Word* step, int64_t panel_words) {
  auto weight = [&](int v) {
    return unpack<Element, Half>(step + v / kVectorsPerPanel * panel_words + v % kVectorsPerPanel * kLanes);
  };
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

// out[r][column + c] = sum over k of in[r][k] * panels[k][c], for `Panels` panels in a row.
template <class Element, int Rows, int Panels>
void tile(const float* const* in, const Word* panels, int64_t steps, float* const* out, int64_t column,
          Prefetch ahead) {
  constexpr int Vectors = Panels * kVectorsPerPanel;
  const int64_t panel_words = steps * kPanel;
  const float* x[Rows];
  Floats sums[Rows][Vectors];
  SPECJAX_UNROLL for (int r = 0; r < Rows; ++r) {
    x[r] = in[r];
    SPECJAX_UNROLL for (int v = 0; v < Vectors; ++v) sums[r][v] = Floats{};
  }
  for (int64_t depth = 0; depth < steps * kPerWord<Element>; depth += kPerWord<Element>) {
    __builtin_prefetch(ahead.from, 0, 2);
    ahead.from += ahead.stride;
    add_products<Element, 0>(sums, x, depth, panels, panel_words);
    if constexpr (kPerWord<Element> == 2) {
      asm("" : "+r"(panels));  // Reload the words: keeping them would spill an accumulator.
      add_products<Element, 1>(sums, x, depth + 1, panels, panel_words);
    }
    panels += kPanel;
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
