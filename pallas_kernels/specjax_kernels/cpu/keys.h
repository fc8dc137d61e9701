// Walks one KV head's tokens a block at a time, and multiplies their keys with queries.
#pragma once

#include <cmath>
#include <type_traits>
#include <vector>

#include "queries.h"
#include "softmax.h"

namespace specjax {

constexpr int kSegment = 512;  // keys in one thread's share of a long context

// Whether a pool of these elements has a scale for each key and each value.
template <class Element>
constexpr bool kScaled = std::is_same_v<Element, int8_t>;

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
  // It prefetches the first `fetched` channels of each token. A missing token is read as `zeros` zeros.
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

  // For each block of a segment, calls `staged()` once its keys are laid out, and then calls
  // `body(Rows, first row, first key, lines to prefetch)` for each tile of rows that sees some of them.
  template <class Staged, class Body>
  void for_each_tile(const Unit& unit, int64_t segment, Staged staged, Body body) {
    queries_.resize(unit.rows);
    visible_.resize(unit.rows);
    for (int64_t r = 0; r < unit.rows; ++r) {
      queries_[r] = a_.q + query_index(unit, r) * a_.dim;
      const int64_t position = a_.starts[unit.request] + unit.first_query + r / group_;
      visible_[r] = {unit.keys_before_window(a_, position), unit.keys_before(position + 1)};
    }
    const int64_t tiles = ceil_div(unit.rows, kTileRows), height = ceil_div(unit.rows, tiles);
    const int64_t end = std::min(unit.keys, (segment + 1) * kSegment - unit.phase);
    const int64_t begin = std::max(first_block(unit), segment * kSegment - unit.phase);
    locate(unit, begin);
    for (int64_t first = begin; first < end; first += kBlock) {
      std::copy_n(upcoming_, kBlock, tokens_);
      if constexpr (kScaled<Element>) read_scales();
      const bool moves_on = next_ && first + kBlock >= unit.keys;
      locate(moves_on ? *next_ : unit, moves_on ? first_block(*next_) : first + kBlock);
      pace_ = unit.rows <= 2 ? 2 : 1;  // With few rows, staging takes more of a block's time.
      pace_ == 2 ? stage<2>() : stage<1>();
      staged();
      for (int64_t row = 0; row < unit.rows; row += height) {
        const int rows = std::min(height, unit.rows - row);
        if (visible_[row + rows - 1].end <= first || visible_[row].begin >= first + kBlock) continue;
        // The first tile fetches the next block as it goes.
        with_rows(rows, [&](auto Rows) { body(Rows, row, first, (row ? no_lines_ : upcoming_lines_).data()); });
      }
    }
  }

  int64_t query_index(const Unit& unit, int64_t row) const {
    const int64_t query = a_.offset(unit.request) + unit.first_query + row / group_;
    return query * a_.heads + unit.kv_head * group_ + row % group_;
  }

  // Multiplies a tile of rows with the block's keys. Meanwhile it prefetches `key_lines()` of the lines `ahead`.
  template <int Rows>
  __attribute__((noinline)) void score(int64_t row, float (&scores)[Rows][kBlock], const char* const* ahead) {
    constexpr int Together = side_by_side(Rows * kVectorsPerPanel);
    float* out[Rows];
    for (int r = 0; r < Rows; ++r) out[r] = scores[r];
    for (int p = 0; p < kBlock / kPanel; p += Together) {
      const Panels panels{keys_[p * key_steps_].words, key_steps_, kPanel, key_steps_ * kPanel, 0};
      const ListedLines fetch{ahead + pace_ * key_lines() / 4 + p * key_steps_, Together};
      tile<Element, Rows, Together, 1>(&queries_[row], panels, out, p * kPanel, fetch);
    }
    if constexpr (kScaled<Element>) {
      for (int r = 0; r < Rows; ++r) multiply(scores[r], key_scales_);
    }
  }

  // Sets a row's scores to -inf for the keys that it does not see, in the block that begins at key `first`.
  SPECJAX_INLINE void mask(int64_t row, int64_t first, float* scores) const {
    const auto [begin, end] = visible_[row];
    for (int64_t j = std::min<int64_t>(begin - first, kBlock); j > 0; --j) scores[j - 1] = -INFINITY;
    for (int64_t j = std::max<int64_t>(end - first, 0); j < kBlock; ++j) scores[j] = -INFINITY;
  }

  static SPECJAX_INLINE void multiply(float* block, const float* factors) {
    SPECJAX_UNROLL for (int j = 0; j < kBlock; j += kLanes) {
      store(block + j, load<Floats>(block + j) * load<Floats>(factors + j));
    }
  }

  int64_t key_lines() const { return keys_.size(); }

  const Queries a_;
  const float scale_ = M_LOG2E / std::sqrt(double(a_.dim));
  const Element* tokens_[kBlock];
  float key_scales_[kBlock], value_scales_[kBlock];
  const Unit* next_ = nullptr;  // the unit whose first block is prefetched during this one's last

 private:
  struct alignas(kLine) Line {
    Word words[kPanel];
  };

  struct Range {
    int64_t begin, end;
  };

  // Blocks begin at multiples of their size whatever the window, so that every query sums in the same order.
  static int64_t first_block(const Unit& unit) { return unit.skipped / kBlock * kBlock; }

  // The index of a token among all the pool's pages and KV heads.
  int64_t slot_of(const Unit& unit, uint32_t position) const {
    const uint32_t page_size = a_.page_size;
    const int64_t entry = a_.table[unit.request * a_.table_width + position / page_size];
    const int64_t page = std::clamp<int64_t>(entry, 0, a_.pages - 1);
    return (page * a_.kv_heads + unit.kv_head) * page_size + position % page_size;
  }

  // Finds the next block's tokens. Slots before the window or past the end may hold NaN, so zeros replace them.
  void locate(const Unit& unit, int64_t first) {
    const uint32_t size = 2 * a_.dim, page_size = a_.page_size;
    const int end = std::clamp<int64_t>(unit.keys - first, 0, kBlock);
    const int begin = std::clamp<int64_t>(unit.skipped - first, 0, end);
    if constexpr (kScaled<Element>) std::fill_n(upcoming_scales_, kBlock, kNoScales);
    std::fill(upcoming_, upcoming_ + begin, zeros_.data());
    const int32_t* const positions = unit.positions ? unit.positions + first : nullptr;
    for (int j = begin; j < end;) {
      const uint32_t position = positions ? positions[j] : first + j;
      const int64_t slot = slot_of(unit, position);
      const Element* token = static_cast<const Element*>(a_.pool) + slot * size;
      const int most = std::min<int>(page_size - position % page_size, end - j);
      int run = positions ? 1 : most;
      while (run < most && positions[j + run] == position + run) ++run;
      for (int i = 0; i < run; ++i, token += size) upcoming_[j + i] = token;
      if constexpr (kScaled<Element>) {
        for (int i = 0; i < run; ++i) __builtin_prefetch(upcoming_scales_[j + i] = a_.scales + 2 * (slot + i));
      }
      j += run;
    }
    std::fill(upcoming_ + end, upcoming_ + kBlock, zeros_.data());
    // Four addresses make one vector store. Later stores overwrite any that a token did not need.
    using Addresses = uintptr_t __attribute__((vector_size(4 * sizeof(uintptr_t))));
    const int64_t token_lines = token_lines_;
    for (int64_t i = (token_lines - 1) / 4 * 4; i >= 0; i -= 4) {
      const Addresses offsets = uintptr_t(i * kLine) + Addresses{0, kLine, 2 * kLine, 3 * kLine};
      const char** line = upcoming_lines_.data() + i;
      SPECJAX_UNROLL for (int j = 0; j < kBlock; ++j, line += token_lines) store(line, uintptr_t(upcoming_[j]) + offsets);
    }
  }

  void read_scales() {
    for (int j = 0; j < kBlock; ++j) {
      key_scales_[j] = upcoming_scales_[j][0];
      value_scales_[j] = upcoming_scales_[j][1];
    }
  }

  // Lays the block's keys out as panels, with one column for each token. It starts to fetch the next block, since
  // a processor drops prefetches that come faster than memory answers.
  template <int Pace>
  void stage() {
    const int64_t steps = key_steps_;
    const char* const* ahead = upcoming_lines_.data();
    for (int j = 0; j < kBlock; j += 8) {
      const Word* from[8];
      SPECJAX_UNROLL for (int i = 0; i < 8; ++i) from[i] = reinterpret_cast<const Word*>(tokens_[j + i]);
      Word* to = keys_[j / kPanel * steps].words + j % kPanel;
      int64_t step = 0;
      for (; step + 4 <= steps; step += 4) {
        SPECJAX_UNROLL for (int line = 0; line < Pace; ++line) __builtin_prefetch(*ahead++);
        transpose_8x4(from, step, to + step * kPanel, kPanel);
      }
      for (; step < steps; ++step) {
        for (int i = 0; i < 8; ++i) to[step * kPanel + i] = load<Word>(from[i] + step);
      }
    }
  }

  static constexpr float kNoScales[2] = {};

  const int64_t group_, key_steps_, token_lines_;
  int pace_ = 1;  // lines prefetched for each tile of keys that is staged
  std::vector<Line> keys_;
  const std::vector<Element> zeros_;
  std::vector<const char*> upcoming_lines_;
  const std::vector<const char*> no_lines_;
  std::vector<const float*> queries_;
  std::vector<Range> visible_;  // for each row, which of the unit's keys it sees
  const Element* upcoming_[kBlock];
  const float* upcoming_scales_[kBlock];
};

}  // namespace specjax
