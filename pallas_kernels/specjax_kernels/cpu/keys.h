// Walks one KV head's tokens a block at a time, and multiplies their keys with queries.
#pragma once

#include <cmath>
#include <vector>

#include "softmax.h"

namespace specjax {

struct Queries {
  const float* q;    // [batch][width][heads][dim]
  const void* pool;  // [pages][kv_heads][page_size][key, then value]
  const int32_t *table, *lengths, *starts, *counts;
  int64_t batch, width, heads, dim, pages, kv_heads, page_size, table_width;

  int64_t group() const { return heads / kv_heads; }
  int64_t count(int64_t request) const { return std::min<int64_t>(counts[request], width); }
  int64_t length(int64_t request) const { return std::min<int64_t>(lengths[request], table_width * page_size); }
};

constexpr int kSegment = 512;  // keys in one thread's share of a long context

// Some of one request's queries, for all the query heads of one KV head.
struct Unit {
  int64_t request, kv_head, first_query, rows;
  int64_t keys;              // how many its last query sees
  const int32_t* positions;  // of those keys, ascending; null if they are the first ones

  int64_t keys_before(int64_t position) const {
    return positions ? std::lower_bound(positions, positions + keys, position) - positions
                     : std::min(keys, position);
  }
};

// How many copies of a small tile to run side by side: 1, 2 or 4. Using every accumulator would spill.
constexpr int side_by_side(int accumulators) {
  const int fit = kAccumulators * 5 / 6 / accumulators;
  return fit >= 4 ? 4 : fit >= 2 ? 2 : 1;
}

// A `Prefetch` for memory that is not contiguous: a list of its cache lines.
struct ListedLines {
  const char* const* next;
  int stride;
  SPECJAX_INLINE void fetch(int64_t, int line) const { __builtin_prefetch(next[line]); }
  SPECJAX_INLINE void advance() { next += stride; }
};

// One thread's scratch space for keys.
template <class Element>
class KeyReader {
 protected:
  // It fetches `fetched` channels of each token ahead, and stands `zeros` channels in for a missing token.
  KeyReader(const Queries& a, int64_t fetched, int64_t zeros)
      : a_(a),
        group_(a.group()),
        key_steps_(a.dim / kPerWord<Element>),
        token_lines_(ceil_div(fetched * sizeof(Element), kLine)),
        keys_(key_steps_ * kBlock / kPanel),
        zeros_(zeros),
        upcoming_lines_(kBlock * ceil_div(zeros * sizeof(Element), kLine) + kBlock,
                        reinterpret_cast<const char*>(zeros_.data())),
        no_lines_(upcoming_lines_) {}

  // Calls `body(Rows, first row, first key, lines to fetch)` for each tile of rows on each block of a segment.
  template <class Staged, class Body>
  void for_each_tile(const Unit& unit, int64_t segment, Staged staged, Body body) {
    queries_.resize(unit.rows);
    visible_.resize(unit.rows);
    for (int64_t r = 0; r < unit.rows; ++r) {
      queries_[r] = a_.q + query_index(unit, r) * a_.dim;
      visible_[r] = unit.keys_before(a_.starts[unit.request] + unit.first_query + r / group_ + 1);
    }
    const int64_t tiles = ceil_div(unit.rows, kTileRows), height = ceil_div(unit.rows, tiles);
    const int64_t end = std::min(unit.keys, (segment + 1) * kSegment);
    locate(unit, segment * kSegment);
    for (int64_t first = segment * kSegment; first < end; first += kBlock) {
      std::copy_n(upcoming_, kBlock, tokens_);
      const bool moves_on = next_ && first + kBlock >= unit.keys;
      locate(moves_on ? *next_ : unit, moves_on ? 0 : first + kBlock);
      stage();
      staged();
      for (int64_t row = 0; row < unit.rows; row += height) {
        const int rows = std::min(height, unit.rows - row);
        if (visible_[row + rows - 1] <= first) continue;
        // The first tile fetches the next block as it goes.
        with_rows(rows, [&](auto Rows) { body(Rows, row, first, (row ? no_lines_ : upcoming_lines_).data()); });
      }
    }
  }

  int64_t query_index(const Unit& unit, int64_t row) const {
    const int64_t query = unit.request * a_.width + unit.first_query + row / group_;
    return query * a_.heads + unit.kv_head * group_ + row % group_;
  }

  // Fetches `key_lines()` of the lines `ahead`.
  template <int Rows>
  __attribute__((noinline)) void score(int64_t row, float (&scores)[Rows][kBlock], const char* const* ahead) {
    constexpr int Together = side_by_side(Rows * kVectorsPerPanel);
    float* out[Rows];
    for (int r = 0; r < Rows; ++r) out[r] = scores[r];
    for (int p = 0; p < kBlock / kPanel; p += Together) {
      const Panels panels{keys_[p * key_steps_].words, key_steps_, kPanel, key_steps_ * kPanel, 0};
      const ListedLines fetch{ahead + p * key_steps_, Together};
      tile<Element, Rows, Together, 1>(&queries_[row], panels, out, p * kPanel, fetch);
    }
  }

  int64_t key_lines() const { return keys_.size(); }

  const Queries a_;
  const float scale_ = M_LOG2E / std::sqrt(double(a_.dim));
  std::vector<int64_t> visible_;  // for each row, how many of the unit's keys it sees
  const Element* tokens_[kBlock];
  const Unit* next_ = nullptr;  // whose first block is fetched during this one's last

 private:
  struct alignas(kLine) Line {
    Word words[kPanel];
  };

  const Element* page_of(const Unit& unit, uint32_t position) const {
    const int64_t entry = a_.table[unit.request * a_.table_width + position / uint32_t(a_.page_size)];
    const int64_t page = std::clamp<int64_t>(entry, 0, a_.pages - 1);
    return static_cast<const Element*>(a_.pool) + (page * a_.kv_heads + unit.kv_head) * a_.page_size * 2 * a_.dim;
  }

  // Finds the next block. Slots past the end may hold anything, so they are read as zeros.
  void locate(const Unit& unit, int64_t first) {
    const uint32_t size = 2 * a_.dim, page_size = a_.page_size;
    const int live = std::clamp<int64_t>(unit.keys - first, 0, kBlock);
    for (int j = 0; j < live;) {
      const uint32_t position = unit.positions ? unit.positions[first + j] : first + j;
      const Element* token = page_of(unit, position) + position % page_size * size;
      const int run = unit.positions ? 1 : std::min<int>(page_size - position % page_size, live - j);
      for (int i = 0; i < run; ++i) upcoming_[j++] = token + i * size;
    }
    std::fill(upcoming_ + live, upcoming_ + kBlock, zeros_.data());
    const char** line = upcoming_lines_.data();
    const int token_lines = token_lines_;
    for (const Element* token : upcoming_) {
      // Always four at a time, which is one vector store. The next token's overwrite any that are spare.
      for (int i = 0; i < token_lines; i += 4) {
        using Addresses = uintptr_t __attribute__((vector_size(4 * sizeof(uintptr_t))));
        store(line + i, uintptr_t(token) + i * kLine + Addresses{0, kLine, 2 * kLine, 3 * kLine});
      }
      line += token_lines;
    }
  }

  // Lays the block's keys out as panels with a column a token.
  void stage() {
    const int64_t steps = key_steps_;
    for (int j = 0; j < kBlock; j += 8) {
      const Word* from[8];
      SPECJAX_UNROLL for (int i = 0; i < 8; ++i) from[i] = reinterpret_cast<const Word*>(tokens_[j + i]);
      Word* to = keys_[j / kPanel * steps].words + j % kPanel;
      int64_t step = 0;
      for (; step + 4 <= steps; step += 4) transpose_8x4(from, step, to + step * kPanel, kPanel);
      for (; step < steps; ++step) {
        for (int i = 0; i < 8; ++i) to[step * kPanel + i] = load<Word>(from[i] + step);
      }
    }
  }

  const int64_t group_, key_steps_, token_lines_;
  std::vector<Line> keys_;
  const std::vector<Element> zeros_;
  std::vector<const char*> upcoming_lines_;
  const std::vector<const char*> no_lines_;
  std::vector<const float*> queries_;
  const Element* upcoming_[kBlock];
};

}  // namespace specjax
