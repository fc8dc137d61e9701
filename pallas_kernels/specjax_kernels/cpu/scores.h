// The attention probability that each token got, from the keys and a saved logsumexp. No value is read.
#pragma once

#include "keys.h"
#include "threads.h"

namespace specjax {

struct Scores {
  Queries queries;
  const float* logsumexp;  // [tokens][heads]
  float* out;              // [batch][kv_heads][table_width * page_size]
  bool largest;            // whether to take the maximum over the queries and the GQA group, or the sum
};

template <class Element>
class Scorer : KeyReader<Element> {
 public:
  explicit Scorer(const Scores& s) : KeyReader<Element>(s.queries, s.queries.dim, 2 * s.queries.dim), s_(s) {}

  void segment(const Unit& unit, int64_t index) {
    alignas(kLine) float totals[kSegment] = {};
    offsets_.resize(unit.rows);
    for (int64_t r = 0; r < unit.rows; ++r) {
      offsets_[r] = -std::max(s_.logsumexp[this->query_index(unit, r)], kNoScore) * float(M_LOG2E);
    }
    this->for_each_tile(unit, index, [] {}, [&](auto Rows, int64_t row, int64_t first, auto ahead) {
      alignas(kLine) float scores[Rows][kBlock];
      this->template score<Rows>(row, scores, ahead);
      for (int r = 0; r < Rows; ++r) {
        this->mask(row + r, first, scores[r]);
        add(scores[r], offsets_[row + r], totals + first % kSegment);
      }
    });
    const Queries& a = s_.queries;
    float* out = s_.out + (unit.request * a.kv_heads + unit.kv_head) * a.table_width * a.page_size;
    std::copy_n(totals, std::min<int64_t>(kSegment, unit.keys - index * kSegment), out + index * kSegment);
  }

 private:
  SPECJAX_INLINE void add(const float* scores, float offset, float* totals) const {
    SPECJAX_UNROLL for (int j = 0; j < kBlock; j += kLanes) {
      // A logsumexp over only some of the keys can leave a positive exponent.
      const Floats exponent = fma(load<Floats>(scores + j), splat(this->scale_), splat(offset));
      const Floats weight = exp2(exponent < 127.f ? exponent : splat(127.f)), total = load<Floats>(totals + j);
      store(totals + j, s_.largest ? maximum(total, weight) : total + weight);
    }
  }

  const Scores s_;
  std::vector<float> offsets_;
};

template <class Element>
void token_scores(const Scores& s, Team& team) {
  const Queries& a = s.queries;
  std::fill_n(s.out, a.batch * a.kv_heads * a.table_width * a.page_size, 0.f);
  std::vector<std::pair<Unit, int64_t>> shares;
  for (int64_t request = 0; request < a.batch; ++request) {
    for (int64_t head = 0; a.count(request) > 0 && head < a.kv_heads; ++head) {
      const Unit unit(a, request, head, 0, a.count(request), a.length(request), nullptr);
      for (int64_t s = unit.skipped / kSegment; !unit.empty() && s * kSegment < unit.keys; ++s) {
        shares.emplace_back(unit, s);
      }
    }
  }
  team.share(shares.size(), [&](int64_t begin, int64_t end) {
    Scorer<Element> scorer(s);
    for (int64_t i = begin; i < end; ++i) scorer.segment(shares[i].first, shares[i].second);
  });
}

}  // namespace specjax
