// Running softmax sums for some query rows, in base 2.
#pragma once

#include <cmath>
#include <numeric>
#include <vector>

#include "tile.h"

namespace specjax {

constexpr int kBlock = 64;          // keys in one step of the softmax; a block of KV fits in L1
constexpr float kNoScore = -1e30f;  // finite, so that folding two empty sums gives no NaN

// Each row is [weighted values][weights, by lane][top score], all unnormalised.
class Sums {
 public:
  void reset(int64_t rows, int64_t channels) {
    rows_ = rows;
    size_ = channels + kLanes;
    data_.assign(rows * (size_ + kLanes), 0.f);
    for (int64_t r = 0; r < rows; ++r) top(r) = kNoScore;
  }
  int64_t row_size() const { return size_ + kLanes; }
  float* values(int64_t r) { return &data_[r * (size_ + kLanes)]; }
  float* weights(int64_t r) { return values(r) + size_ - kLanes; }
  float& top(int64_t r) { return values(r)[size_]; }
  float total(int64_t r) { return std::accumulate(weights(r), weights(r) + kLanes, 0.f); }

  // Turns a block's scores into weights in place. A score of -inf weighs 0.
  // Returns the factor by which the row's values must shrink before the block's are added.
  SPECJAX_INLINE float weigh(int64_t r, float* scores, float scale) {
    Floats highest = load<Floats>(scores);
    SPECJAX_UNROLL for (int j = kLanes; j < kBlock; j += kLanes) {
      highest = maximum(highest, load<Floats>(scores + j));
    }
    const float new_top = std::max(top(r), largest_lane(highest) * scale);
    const Floats keep = exp2(splat(top(r) - new_top));
    Floats total = load<Floats>(weights(r)) * keep;
    SPECJAX_UNROLL for (int j = 0; j < kBlock; j += kLanes) {
      const Floats weight = exp2(fma(load<Floats>(scores + j), splat(scale), splat(-new_top)));
      store(scores + j, weight);
      total += weight;
    }
    store(weights(r), total);
    top(r) = new_top;
    return keep[0];
  }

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

}  // namespace specjax
