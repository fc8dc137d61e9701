// Paged multi-query attention with an online softmax.
//
// Keys are taken in blocks and segments at fixed positions, and folded in order. A query's result is
// therefore the same bits alone, among drafts or in a prefill chunk, on any number of threads.
#pragma once

#include <cmath>
#include <vector>

#include "threads.h"
#include "tile.h"

namespace specjax {

struct Attention {
  const float* q;  // [batch][width][heads][dim]
  const void* pool;  // [pages][kv_heads][page_size][key, then value]
  const int32_t *table, *lengths, *starts, *counts;
  float* out;        // [batch][width][heads][dim]
  float* logsumexp;  // [batch][width][heads]
  int64_t batch, width, heads, dim, pages, kv_heads, page_size, table_width;
};

constexpr int kBlock = 64;        // keys staged at a time, to fit L1
constexpr int kSegment = 512;     // keys in one thread's share of a long context
constexpr int kUnitRows = 192;    // query rows that share one staging
constexpr int kGroup = 4;         // panels that one call of `multiply` covers
constexpr float kNoScore = -1e30f;  // finite, so that merging two empty sums gives no NaN

// Some of one request's queries, for all the query heads of one KV head.
struct Unit {
  int64_t request, kv_head, first_query, rows, keys;
};

// Unnormalised softmax sums, in base 2: each row is [weighted values][weights, by lane][top score].
class Sums {
 public:
  void reset(int64_t rows, int64_t dim) {
    rows_ = rows;
    size_ = ceil_div(dim, kLanes) * kLanes + kLanes;
    data_.assign(rows * (size_ + kLanes), 0.f);
    for (int64_t r = 0; r < rows; ++r) top(r) = kNoScore;
  }
  float* values(int64_t r) { return &data_[r * (size_ + kLanes)]; }
  float* weights(int64_t r) { return values(r) + size_ - kLanes; }
  float& top(int64_t r) { return values(r)[size_]; }

  void fold(Sums& later) {
    for (int64_t r = 0; r < rows_; ++r) {
      const float highest = std::max(top(r), later.top(r));
      const Floats keep = exp2(splat(top(r) - highest)), add = exp2(splat(later.top(r) - highest));
      for (int64_t i = 0; i < size_; i += kLanes) {
        store(values(r) + i, fma(load<Floats>(later.values(r) + i), add, load<Floats>(values(r) + i) * keep));
      }
      top(r) = highest;
    }
  }

 private:
  std::vector<float> data_;
  int64_t rows_ = 0, size_ = 0;
};

// One thread's scratch space, and the work that it does there.
template <class Element>
class Attender {
 public:
  explicit Attender(const Attention& a)
      : a_(a),
        group_(a.heads / a.kv_heads),
        key_steps_(a.dim / kPerWord<Element>),
        value_columns_(ceil_div(a.dim, kGroup * kPanel) * kGroup * kPanel),
        keys_(key_steps_ * kBlock),
        values_(value_columns_ * kBlock),
        products_(kTileRows * value_columns_),
        zeros_(2 * a.dim + kLanes) {}

  void segment(const Unit& unit, int64_t index, Sums& sums) {
    sums.reset(unit.rows, a_.dim);
    const int64_t end = std::min(unit.keys, (index + 1) * kSegment);
    for (int64_t first = index * kSegment; first < end; first += kBlock) {
      stage(unit, first);
      const int64_t tiles = ceil_div(unit.rows, kTileRows);
      for (int64_t t = 0, row = 0; t < tiles; ++t) {
        const int height = ceil_div(unit.rows - row, tiles - t);
        with_rows(height, [&](auto Rows) { attend_block<Rows>(unit, row, first, sums); });
        row += height;
      }
    }
  }

  void finish(const Unit& unit, Sums& sums) const {
    for (int64_t r = 0; r < unit.rows; ++r) {
      float total = 0;
      for (int lane = 0; lane < kLanes; ++lane) total += sums.weights(r)[lane];
      if (total == 0) continue;
      const int64_t at = query_index(unit, r);
      for (int64_t d = 0; d < a_.dim; ++d) a_.out[at * a_.dim + d] = sums.values(r)[d] / total;
      a_.logsumexp[at] = sums.top(r) * float(M_LN2) + std::log(total);
    }
  }

 private:
  struct alignas(kLine) Line {
    Word words[kPanel];
  };
  // Zeroed words that start on a cache line.
  struct Panels : std::vector<Line> {
    explicit Panels(int64_t words) : std::vector<Line>(words / kPanel) {}
    Word* at(int64_t word) { return reinterpret_cast<Word*>(this->data()) + word; }
  };

  int64_t query_index(const Unit& unit, int64_t row) const {
    const int64_t query = unit.request * a_.width + unit.first_query + row / group_;
    return query * a_.heads + unit.kv_head * group_ + row % group_;
  }

  // Slots past the end may hold anything, so they are read as zeros.
  void locate(const Unit& unit, int64_t first, const char** tokens) const {
    const int64_t token_bytes = 2 * a_.dim * sizeof(Element);
    const int live = std::clamp<int64_t>(unit.keys - first, 0, kBlock);
    for (int j = 0; j < live;) {
      const int64_t entry = a_.table[unit.request * a_.table_width + (first + j) / a_.page_size];
      const int64_t page = std::clamp<int64_t>(entry, 0, a_.pages - 1);
      const char* base = static_cast<const char*>(a_.pool) +
                         (page * a_.kv_heads + unit.kv_head) * a_.page_size * token_bytes;
      for (int64_t slot = (first + j) % a_.page_size; slot < a_.page_size && j < live; ++slot) {
        tokens[j++] = base + slot * token_bytes;
      }
    }
    std::fill(tokens + live, tokens + kBlock, reinterpret_cast<const char*>(zeros_.data()));
  }

  // Lays a block out as panels: keys with a column a token, values with a column a channel.
  void stage(const Unit& unit, int64_t first) {
    const char* tokens[kBlock];
    locate(unit, first, tokens);
    locate(unit, first + kBlock, upcoming_);
    fetched_ = 0;
    const int64_t steps = key_steps_, dim = a_.dim;
    Word *const keys = keys_.at(0), *const values = values_.at(0);
    for (int j = 0; j < kBlock; j += 8) {
      Word* to = keys + j / kPanel * steps * kPanel + j % kPanel;
      int64_t step = 0;
      for (; step + 4 <= steps; step += 4) transpose_8x4(tokens + j, 4 * step, to + step * kPanel, kPanel);
      for (; step < steps; ++step) {
        for (int i = 0; i < 8; ++i) to[step * kPanel + i] = load<Word>(tokens[j + i] + 4 * step);
      }
      for (int i = j; i < j + 8; ++i) {
        const Element* value = reinterpret_cast<const Element*>(tokens[i]) + dim;
        int64_t d = 0;
        for (; d + kPanel <= dim; d += kPanel) {
          SPECJAX_UNROLL for (int v = 0; v < kPanel; v += kLanes) {
            store(values + d * kBlock + i * kPanel + v, widen(value + d + v));
          }
        }
        for (int64_t rest = d; rest < dim; ++rest) {
          Word bits = 0;
          std::memcpy(&bits, value + rest, sizeof(Element));
          values[d * kBlock + i * kPanel + rest - d] = bits << (32 - 8 * sizeof(Element));
        }
      }
    }
  }

  // kGroup panels, as many at once as the registers allow, fetching the next block meanwhile.
  template <class Weight, int Rows>
  void multiply(const float* const* in, const Word* panels, int64_t steps, float* const* out, int64_t column) {
    constexpr int Fit = kAccumulators / (Rows * kVectorsPerPanel);
    constexpr int Together = Fit >= 4 ? 4 : Fit >= 2 ? 2 : 1;
    for (int p = 0; p < kGroup; p += Together) {
      const int64_t lines_per_token = ceil_div(2 * a_.dim * sizeof(Element), kLine);
      Prefetch ahead{reinterpret_cast<const char*>(panels), 0};
      if (fetched_ < kBlock) ahead = {upcoming_[fetched_], kLine};
      fetched_ += std::max<int64_t>(1, steps / lines_per_token);
      tile<Weight, Rows, Together>(in, panels + p * steps * kPanel, steps, out, column + p * kPanel, ahead);
    }
  }

  template <int Rows>
  void attend_block(const Unit& unit, int64_t first_row, int64_t first_key, Sums& sums) {
    alignas(kLine) float scores[Rows][kBlock];
    const float* queries[Rows];
    float *score_rows[Rows], *product_rows[Rows];
    int64_t visible[Rows];
    for (int r = 0; r < Rows; ++r) {
      const int64_t position = a_.starts[unit.request] + unit.first_query + (first_row + r) / group_;
      visible[r] = std::min(position + 1, unit.keys) - first_key;
      queries[r] = a_.q + query_index(unit, first_row + r) * a_.dim;
      score_rows[r] = scores[r];
      product_rows[r] = &products_[r * value_columns_];
    }
    if (visible[Rows - 1] <= 0) return;

    multiply<Element, Rows>(queries, keys_.at(0), key_steps_, score_rows, 0);
    Floats keep[Rows];
    for (int r = 0; r < Rows; ++r) keep[r] = to_weights(scores[r], visible[r], sums, first_row + r);
    for (int64_t column = 0; column < value_columns_; column += kGroup * kPanel) {
      multiply<float, Rows>(score_rows, values_.at(column * kBlock), kBlock, product_rows, column);
    }
    for (int r = 0; r < Rows; ++r) {
      float* total = sums.values(first_row + r);
      for (int64_t d = 0; d < a_.dim; d += kLanes) {
        store(total + d, fma(load<Floats>(total + d), keep[r], load<Floats>(product_rows[r] + d)));
      }
    }
  }

  // Turns scores into softmax weights in place. Returns what the row's earlier sums shrink by.
  SPECJAX_INLINE Floats to_weights(float* scores, int64_t visible, Sums& sums, int64_t row) const {
    for (int64_t j = std::max<int64_t>(visible, 0); j < kBlock; ++j) scores[j] = -INFINITY;
    Floats highest = load<Floats>(scores);
    SPECJAX_UNROLL for (int j = kLanes; j < kBlock; j += kLanes) {
      highest = maximum(highest, load<Floats>(scores + j));
    }
    const float top = std::max(sums.top(row), largest_lane(highest) * scale_);
    const Floats keep = exp2(splat(sums.top(row) - top));
    Floats total = load<Floats>(sums.weights(row)) * keep;
    SPECJAX_UNROLL for (int j = 0; j < kBlock; j += kLanes) {
      const Floats weights = exp2(fma(load<Floats>(scores + j), splat(scale_), splat(-top)));
      store(scores + j, weights);
      total += weights;
    }
    store(sums.weights(row), total);
    sums.top(row) = top;
    return keep;
  }

  const Attention a_;
  const int64_t group_, key_steps_, value_columns_;
  const float scale_ = M_LOG2E / std::sqrt(double(a_.dim));
  Panels keys_, values_;
  std::vector<float> products_;
  const std::vector<Element> zeros_;
  const char* upcoming_[kBlock];
  int64_t fetched_ = 0;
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
      total.reset(units[u].rows, a.dim);
      for (int64_t s = 0; s * kSegment < units[u].keys; ++s) {
        if (!split) attender.segment(units[u], s, part);
        total.fold(split ? ready[first_share[u] + s] : part);
      }
      attender.finish(units[u], total);
    }
  });
}

}  // namespace specjax
