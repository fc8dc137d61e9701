// Rows of float32 against a packed weight, reading the weight once however many rows there are.
#pragma once

#include <vector>

#include "threads.h"
#include "tile.h"

namespace specjax {

struct Matmul {
  const float* x;      // [rows][kStreams * steps * elements in a word]
  const Word* weight;  // [kStreams][panels][steps][kPanel]
  const bool* live;    // [rows]; a dead row costs nothing and gives zeros
  float* out;          // [rows][panels * kPanel]
  int64_t rows, panels, steps;
};

constexpr int kStreams = 4;                  // a core reads several streams faster than one
constexpr int64_t kStreamAhead = 512;        // bytes; about one memory latency of reading
constexpr int64_t kInputBlock = 256 * 1024;  // bytes of x that stay in L2 while the panels pass

// Out of line, so that its loop has every register.
template <class Element, int Rows>
__attribute__((noinline)) void matmul_tile(const float* const* in, Panels weights, float* const* out,
                                           int64_t column, Prefetch ahead) {
  tile<Element, Rows, 1, kStreams>(in, weights, out, column, ahead);
}

template <class Element>
void multiply_panel(const Matmul& m, const float* const* in, float* const* out, int rows, int64_t panel) {
  const Word* weight = m.weight + panel * m.steps * kPanel;
  const int64_t panel_bytes = m.steps * kLine;
  const int tiles = ceil_div(rows, kTileRows);
  // One tile streams its own panel. Several each fetch a share of the next, so memory never idles.
  const char* next = reinterpret_cast<const char*>(weight) + (tiles == 1 ? kStreamAhead : panel_bytes);
  const int64_t stride = ceil_div(kLine, tiles);
  for (int t = 0, row = 0; t < tiles; ++t) {
    const int height = ceil_div(rows - row, tiles - t);
    with_rows(height, [&](auto Rows) {
      matmul_tile<Element, Rows>(in + row, {weight, m.steps, m.panels * m.steps * kPanel}, out + row,
                                 panel * kPanel, {next + t * stride * m.steps, stride});
    });
    row += height;
  }
}

template <class Element>
void matmul(const Matmul& m, Team& team) {
  const int64_t depth = kStreams * m.steps * kPerWord<Element>, columns = m.panels * kPanel;
  std::vector<const float*> in;
  std::vector<float*> out;
  for (int64_t row = 0; row < m.rows; ++row) {
    if (m.live[row]) {
      in.push_back(m.x + row * depth);
      out.push_back(m.out + row * columns);
    } else {
      std::fill_n(m.out + row * columns, columns, 0.f);
    }
  }
  const int64_t rows = in.size();
  const int64_t block = kTileRows * std::max<int64_t>(8, kInputBlock / (kTileRows * depth * sizeof(float)));
  team.share(ceil_div(rows, block) * m.panels, [&](int64_t begin, int64_t end) {
    for (int64_t task = begin; task < end; ++task) {
      const int64_t first = task / m.panels * block;
      multiply_panel<Element>(m, &in[first], &out[first], std::min(block, rows - first), task % m.panels);
    }
  });
}

}  // namespace specjax
