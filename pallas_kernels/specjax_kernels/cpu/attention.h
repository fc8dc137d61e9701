// Paged multi-query attention with an online softmax.
//
// Keys are taken in blocks and segments at fixed positions, and folded in order. A query's result is
// therefore the same bits alone, among drafts or in a prefill chunk, on any number of threads.
#pragma once

#include <cmath>
#include <vector>

#include "softmax.h"
#include "threads.h"

namespace specjax {

struct Attention {
  const float* q;    // [batch][width][heads][dim]
  const void* pool;  // [pages][kv_heads][page_size][key, then value]
  const int32_t *table, *lengths, *starts, *counts;
  float* out;        // [batch][width][heads][dim]
  float* logsumexp;  // [batch][width][heads]
  int64_t batch, width, heads, dim, pages, kv_heads, page_size, table_width;
};

constexpr int kSegment = 512;   // keys in one thread's share of a long context
constexpr int kUnitRows = 192;  // query rows that share one pass over the keys

// Some of one request's queries, for all the query heads of one KV head.
struct Unit {
  int64_t request, kv_head, first_query, rows, keys;
};

// How many copies of a small tile to run side by side: 1, 2 or 4. Using every accumulator would spill.
constexpr int side_by_side(int accumulators) {
  const int fit = kAccumulators * 5 / 6 / accumulators;
  return fit >= 4 ? 4 : fit >= 2 ? 2 : 1;
}

// One thread's scratch space, and the work that it does there.
template <class Element>
class Attender {
  static constexpr int kHalves = kPerWord<Element>;
  static constexpr int kChannelsPerLoad = kLanes * kHalves;
  static constexpr int kMostChannels = std::min(64, 4 * kChannelsPerLoad);  // in one tile

 public:
  explicit Attender(const Attention& a)
      : channels(ceil_div(a.dim, kMostChannels) * kMostChannels),
        a_(a),
        group_(a.heads / a.kv_heads),
        key_steps_(a.dim / kHalves),
        keys_(key_steps_ * kBlock / kPanel),
        zeros_(a.dim + channels),
        padded_(channels == a.dim ? 0 : kBlock * (a.dim + channels)) {}

  const int64_t channels;  // the head size, rounded up to whole tiles

  void segment(const Unit& unit, int64_t index, Sums& sums) {
    sums.reset(unit.rows, channels);
    queries_.resize(unit.rows);
    visible_.resize(unit.rows);
    for (int64_t r = 0; r < unit.rows; ++r) {
      queries_[r] = a_.q + query_index(unit, r) * a_.dim;
      visible_[r] = std::min(unit.keys, a_.starts[unit.request] + unit.first_query + r / group_ + 1);
    }
    const int64_t tiles = ceil_div(unit.rows, kTileRows), height = ceil_div(unit.rows, tiles);
    const int64_t end = std::min(unit.keys, (index + 1) * kSegment);
    locate(unit, index * kSegment, upcoming_);
    for (int64_t first = index * kSegment; first < end; first += kBlock) {
      std::copy_n(upcoming_, kBlock, tokens_);
      locate(unit, first + kBlock, upcoming_);
      stage();
      for (int64_t row = 0; row < unit.rows; row += height) {
        const int rows = std::min(height, unit.rows - row);
        with_rows(rows, [&](auto Rows) { attend_block<Rows>(row, first, sums); });
      }
    }
  }

  void finish(const Unit& unit, Sums& sums) const {
    for (int64_t r = 0; r < unit.rows; ++r) {
      float total = 0;
      for (int lane = 0; lane < kLanes; ++lane) total += sums.weights(r)[lane];
      if (total == 0) continue;
      const int64_t at = query_index(unit, r);
      for (int64_t d = 0; d < a_.dim; ++d) {
        const int64_t within = d % kChannelsPerLoad;  // A load's even channels lie before its odd ones.
        const int64_t stored = d - within + within % kHalves * kLanes + within / kHalves;
        a_.out[at * a_.dim + d] = sums.values(r)[stored] / total;
      }
      a_.logsumexp[at] = sums.top(r) * float(M_LN2) + std::log(total);
    }
  }

 private:
  struct alignas(kLine) Line {
    Word words[kPanel];
  };

  int64_t query_index(const Unit& unit, int64_t row) const {
    const int64_t query = unit.request * a_.width + unit.first_query + row / group_;
    return query * a_.heads + unit.kv_head * group_ + row % group_;
  }

  // Slots past the end may hold anything, so they are read as zeros.
  void locate(const Unit& unit, int64_t first, const Element** tokens) const {
    const int64_t size = 2 * a_.dim, page_size = a_.page_size;
    const int live = std::clamp<int64_t>(unit.keys - first, 0, kBlock);
    for (int j = 0; j < live;) {
      const int64_t entry = a_.table[unit.request * a_.table_width + (first + j) / page_size];
      const int64_t page = std::clamp<int64_t>(entry, 0, a_.pages - 1);
      const Element* base =
          static_cast<const Element*>(a_.pool) + (page * a_.kv_heads + unit.kv_head) * page_size * size;
      for (int64_t slot = (first + j) % page_size; slot < page_size && j < live; ++slot) {
        tokens[j++] = base + slot * size;
      }
    }
    std::fill(tokens + live, tokens + kBlock, zeros_.data());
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
    // An unusual head size is copied, so that whole tiles never read past a token.
    for (int j = 0; !padded_.empty() && j < kBlock; ++j) {
      Element* copy = &padded_[j * (a_.dim + channels)];
      std::copy_n(tokens_[j] + a_.dim, a_.dim, copy + a_.dim);
      tokens_[j] = copy;
    }
  }

  template <int Rows>
  __attribute__((noinline)) void score(const float* const* queries, float (&scores)[Rows][kBlock],
                                       const Element* const* ahead) {
    constexpr int Together = side_by_side(Rows * kVectorsPerPanel);
    float* out[Rows];
    for (int r = 0; r < Rows; ++r) out[r] = scores[r];
    for (int p = 0; p < kBlock / kPanel; p += Together) {
      const Word* panels = keys_[p * key_steps_].words;
      const Prefetch fetch{reinterpret_cast<const char*>(ahead[p * kPanel / 2]), Together * kLine};
      tile<Element, Rows, Together, 1>(queries, {panels, key_steps_, 0}, out, p * kPanel, fetch);
    }
  }

  // Adds the block's values, read where they lie, under each row's weights.
  template <int Rows>
  __attribute__((noinline)) void add_values(const float (&weights)[Rows][kBlock], const float* keep,
                                            float* const* totals, const Element* const* ahead) {
    constexpr int Loads = std::min(side_by_side(Rows * kHalves), kMostChannels / kChannelsPerLoad);
    constexpr int Vectors = Loads * kHalves;
    const float* x[Rows];
    SPECJAX_UNROLL for (int r = 0; r < Rows; ++r) x[r] = weights[r];
    for (int64_t channel = 0; channel < a_.dim; channel += Vectors * kLanes) {
      const int64_t offset = a_.dim + channel;
      const char* fetch = reinterpret_cast<const char*>(ahead[channel * (kBlock / 2) / channels]);
      Floats sums[Rows][Vectors];
      SPECJAX_UNROLL for (int r = 0; r < Rows; ++r) {
        SPECJAX_UNROLL for (int v = 0; v < Vectors; ++v) {
          sums[r][v] = load<Floats>(totals[r] + channel + v * kLanes) * keep[r];
        }
      }
      for (int j = 0; j < kBlock; ++j) {
        SPECJAX_UNROLL for (size_t byte = 0; byte < Loads * sizeof(Words); byte += kLine) {
          __builtin_prefetch(fetch + j * Loads * sizeof(Words) + byte);
        }
        const Word* value = reinterpret_cast<const Word*>(tokens_[j] + offset);
        add_products(sums, x, j,
                     [&](int v) { return unpack<Element>(value + v / kHalves * kLanes, v % kHalves); });
      }
      SPECJAX_UNROLL for (int r = 0; r < Rows; ++r) {
        SPECJAX_UNROLL for (int v = 0; v < Vectors; ++v) store(totals[r] + channel + v * kLanes, sums[r][v]);
      }
    }
  }

  template <int Rows>
  void attend_block(int64_t row, int64_t first_key, Sums& sums) {
    if (visible_[row + Rows - 1] <= first_key) return;
    alignas(kLine) float scores[Rows][kBlock];
    float keep[Rows], *totals[Rows];
    // The first tile fetches the next block as it goes: half while scoring, half while adding values.
    const Element* const* ahead = row == 0 ? upcoming_ : tokens_;
    score<Rows>(&queries_[row], scores, ahead);
    for (int r = 0; r < Rows; ++r) {
      keep[r] = sums.weigh(row + r, scores[r], visible_[row + r] - first_key, scale_);
      totals[r] = sums.values(row + r);
    }
    add_values<Rows>(scores, keep, totals, ahead + kBlock / 2);
  }

  const Attention a_;
  const int64_t group_, key_steps_;
  const float scale_ = M_LOG2E / std::sqrt(double(a_.dim));
  std::vector<Line> keys_;
  const std::vector<Element> zeros_;
  std::vector<Element> padded_;
  std::vector<const float*> queries_;
  std::vector<int64_t> visible_;
  const Element *tokens_[kBlock], *upcoming_[kBlock];
};

inline std::vector<Unit> list_units(const Attention& a) {
  const int64_t group = a.heads / a.kv_heads, queries = std::max<int64_t>(1, kUnitRows / group);
  std::vector<Unit> units;
  for (int64_t request = 0; request < a.batch; ++request) {
    const int64_t count = std::min<int64_t>(a.counts[request], a.width);
    const int64_t length = std::min<int64_t>(a.lengths[request], a.table_width * a.page_size);
    for (int64_t head = 0; head < a.kv_heads; ++head) {
      for (int64_t first = 0; first < count; first += queries) {
        const int64_t last = std::min(count, first + queries);
        const int64_t keys = std::min(length, a.starts[request] + last);
        if (keys > 0) units.push_back({request, head, first, (last - first) * group, keys});
      }
    }
  }
  return units;
}

template <class Element>
void attention(const Attention& a, Team& team) {
  std::fill_n(a.out, a.batch * a.width * a.heads * a.dim, 0.f);
  std::fill_n(a.logsumexp, a.batch * a.width * a.heads, -INFINITY);
  const std::vector<Unit> units = list_units(a);

  // With too few units to keep the team busy, their segments are computed side by side first.
  std::vector<std::pair<const Unit*, int64_t>> shares;
  std::vector<int64_t> first_share;
  const bool split = int64_t(units.size()) < 8 * team.size() &&
                     std::any_of(units.begin(), units.end(), [](auto& u) { return u.keys > kSegment; });
  for (size_t u = 0; split && u < units.size(); ++u) {
    first_share.push_back(shares.size());
    for (int64_t s = 0; s * kSegment < units[u].keys; ++s) shares.emplace_back(&units[u], s);
  }
  std::vector<Sums> ready(shares.size());
  if (split) {
    team.share(shares.size(), [&](int64_t begin, int64_t end) {
      Attender<Element> attender(a);
      for (int64_t i = begin; i < end; ++i) attender.segment(*shares[i].first, shares[i].second, ready[i]);
    });
  }

  team.share(units.size(), [&](int64_t begin, int64_t end) {
    Attender<Element> attender(a);
    Sums total, part;
    for (int64_t u = begin; u < end; ++u) {
      total.reset(units[u].rows, attender.channels);
      for (int64_t s = 0; s * kSegment < units[u].keys; ++s) {
        if (!split) attender.segment(units[u], s, part);
        total.fold(split ? ready[first_share[u] + s] : part);
      }
      attender.finish(units[u], total);
    }
  });
}

}  // namespace specjax
