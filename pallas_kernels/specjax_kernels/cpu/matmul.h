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
void multiply_panels(const Matmul& m, const float* const* in, float* const* out, int rows, int64_t begin,
                     int64_t end) {
  const int tiles = ceil_div(rows, kTileRows), shortest = rows / tiles, taller = rows % tiles;
  // One tile streams its own panel. Several each fetch a share of the next, so memory never idles.
  const int64_t lead = tiles == 1 ? kStreamAhead : m.steps * kLine, stride = ceil_div(kLine, tiles);
  for (int64_t panel = begin; panel < end; ++panel) {
    const Panels weights{m.weight + panel * m.steps * kPanel, m.steps, m.panels * m.steps * kPanel};
    for (int t = 0, row = 0; t < tiles; row += shortest + (t++ < taller)) {
      const Prefetch ahead{reinterpret_cast<const char*>(weights.first) + lead + t * stride * m.steps,
                           stride};
      with_rows(shortest + (t < taller), [&](auto Rows) {
        matmul_tile<Element, Rows>(in + row, weights, out + row, panel * kPanel, ahead);
      });
    }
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
    // A task is one panel against one block of rows.
    for (int64_t index = begin / m.panels; index * m.panels < end; ++index) {
      const int64_t first = index * block, offset = index * m.panels;
      multiply_panels<Element>(m, &in[first], &out[first], std::min(block, rows - first),
                               std::max<int64_t>(begin - offset, 0), std::min(end - offset, m.panels));
    }
  });
}

}  // namespace specjax
