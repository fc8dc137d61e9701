// Rows of float32 against a packed weight, reading the weight once however many rows there are.
#pragma once

#include <vector>

#include "threads.h"
#include "tile.h"

namespace specjax {

// Weights come in strips two vectors wide or more: with one, a tile would wait on its own multiply-adds.
constexpr int kStripPanels = kVectorsPerPanel == 1 ? 2 : 1, kStrip = kStripPanels * kPanel;  // columns
constexpr int kMatmulRows = std::min(8, kAccumulators * kLanes / kStrip);  // each keeps a pointer in a register

struct Matmul {
  const float* x;      // [rows][kStreams * steps * elements in a word]
  const Word* weight;  // [kStreams][strips][steps][kStrip]
  const bool* live;    // [rows]; a dead row costs nothing and gives zeros
  float* out;          // [rows][strips * kStrip]
  int64_t rows, strips, steps;
};

constexpr int kStreams = 4;                  // a core reads several streams faster than one
constexpr int64_t kStreamAhead = 512;        // bytes; about one memory latency of reading
constexpr int64_t kInputBlock = 256 * 1024;  // bytes of x that stay in L2 while the strips pass

// Out of line, so that its loop has every register.
template <class Element, int Rows>
__attribute__((noinline)) void matmul_tile(const Matmul& m, const float* const* in, const Word* words,
                                           float* const* out, int64_t column, Prefetch ahead) {
  const Panels weights{words, m.steps, kStrip, kPanel, m.strips * m.steps * kStrip};
  tile<Element, Rows, kStripPanels, kStreams>(in, weights, out, column, ahead);
}

template <class Element>
void multiply_strips(const Matmul& m, const float* const* in, float* const* out, int rows, int64_t begin,
                     int64_t end) {
  const int tiles = ceil_div(rows, kMatmulRows), shortest = rows / tiles, taller = rows % tiles;
  // One tile streams its own strip. Several each fetch a share of the next, so memory never idles.
  constexpr int64_t kStep = kStripPanels * kLine;
  const int64_t lead = tiles == 1 ? kStreamAhead : m.steps * kStep, stride = ceil_div(kStep, tiles);
  for (int64_t strip = begin; strip < end; ++strip) {
    const Word* words = m.weight + strip * m.steps * kStrip;
    for (int t = 0, row = 0; t < tiles; row += shortest + (t++ < taller)) {
      const Prefetch ahead{reinterpret_cast<const char*>(words) + lead + t * stride * m.steps, stride};
      with_rows<kMatmulRows>(shortest + (t < taller), [&](auto Rows) {
        matmul_tile<Element, Rows>(m, in + row, words, out + row, strip * kStrip, ahead);
      });
    }
  }
}

template <class Element>
void matmul(const Matmul& m, Team& team) {
  const int64_t depth = kStreams * m.steps * kPerWord<Element>, columns = m.strips * kStrip;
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
  const int64_t block = kMatmulRows * std::max<int64_t>(6, kInputBlock / (kMatmulRows * depth * sizeof(float)));
  team.share(ceil_div(rows, block) * m.strips, [&](int64_t begin, int64_t end) {
    // A task is one strip against one block of rows.
    for (int64_t index = begin / m.strips; index * m.strips < end; ++index) {
      const int64_t first = index * block, offset = index * m.strips;
      multiply_strips<Element>(m, &in[first], &out[first], std::min(block, rows - first),
                               std::max<int64_t>(begin - offset, 0), std::min(end - offset, m.strips));
    }
  });
}

}  // namespace specjax
