// The softmax weights that attention keeps as it goes, from which it emits scores without reading a key twice.
#pragma once

#include "queries.h"
#include "softmax.h"

namespace specjax {

constexpr int kPooled = 8;  // keys that share a score, unless each has its own

// Where the scores go, and how they are made. See `Scoring` in partial.py.
struct Scoring {
  float* out;  // [batch][kv_heads][size], or null if none are wanted
  int64_t size;
  bool largest;  // whether to take the maximum over the rows, or the sum
  bool pooled;   // only with the sum
};

// One unit's weights. Each block's are relative to the row's top score so far, so that is kept with them.
class KeptWeights {
 public:
  void reset(const Unit& unit, const Scoring& scoring) {
    rows_ = unit.rows;
    width_ = scoring.pooled ? kBlock / kPooled : kBlock;
    first_ = unit.skipped / kBlock;
    tops_.assign((ceil_div(unit.keys, kBlock) - first_) * rows_, kNoScore);
    weights_.assign(tops_.size() * width_, 0.f);
  }

  SPECJAX_INLINE void keep(int64_t row, int64_t first_key, const float* weights, float top) {
    const int64_t at = (first_key / kBlock - first_) * rows_ + row;
    tops_[at] = top;
    if (width_ == kBlock) std::copy_n(weights, kBlock, &weights_[at * kBlock]);
    else store(&weights_[at * width_], pooled(weights));
  }

  // Turns the weights into probabilities, now that the `sums` are complete, and reduces them over the rows.
  void emit(Sums& sums, bool largest, float* out, int64_t size) {
    std::vector<float> offsets(rows_);
    for (int64_t r = 0; r < rows_; ++r) {
      const float total = sums.total(r);
      offsets[r] = total == 0 ? 0 : sums.top(r) + std::log2(total);
    }
    for (int64_t block = 0; block * rows_ < int64_t(tops_.size()); ++block) {
      Eight scores[kBlock / 8] = {};
      for (int64_t r = 0, at = block * rows_; r < rows_; ++r, ++at) {
        const float factor = exp2(splat(tops_[at] - offsets[r]))[0];
        for (int j = 0; j < width_ / 8; ++j) {
          const Eight more = load<Eight>(&weights_[at * width_ + 8 * j]) * factor;
          scores[j] = largest ? (more > scores[j] ? more : scores[j]) : scores[j] + more;
        }
      }
      const int64_t start = (first_ + block) * width_;
      std::memcpy(out + start, scores, std::min(width_, size - start) * sizeof(float));
    }
  }

 private:
  using Eight = float __attribute__((vector_size(32)));
  static_assert(kPooled == 8 && kBlock == 64);

  static SPECJAX_INLINE Eight pooled(const float* weights) {
    const Word* groups[8];
    SPECJAX_UNROLL for (int j = 0; j < 8; ++j) groups[j] = reinterpret_cast<const Word*>(weights + 8 * j);
    Eight by[8];  // place in the group
    transpose_8x4(groups, 0, reinterpret_cast<Word*>(by), 8);
    transpose_8x4(groups, 4, reinterpret_cast<Word*>(by + 4), 8);
    return by[0] + by[1] + (by[2] + by[3]) + (by[4] + by[5] + (by[6] + by[7]));
  }

  std::vector<float> tops_, weights_;  // by block, and then by row
  int64_t rows_ = 0, width_ = 0, first_ = 0;
};

}  // namespace specjax
