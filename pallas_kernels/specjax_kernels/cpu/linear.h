// A linear layer with all that surrounds it, in one call. It reads the weights once however many rows there are.
#pragma once

#include <vector>

#include "inputs.h"
#include "products.h"
#include "threads.h"

namespace specjax {

// The fields are the arguments of `Backend.linear`. A null pointer stands for one that is absent.
struct Linear {
  const float* x;  // [rows][depth], or [rows][2][depth] if gated
  Weights weights;
  const std::vector<int64_t>& live;  // the rows to compute
  const float* norm;      // [depth]
  const float* bias;      // [columns]
  const float* residual;  // [rows][columns]
  float* out;             // [rows][columns]
  int64_t depth, columns;
  float eps;
  bool gated;
};

constexpr int64_t kInputBlock = 256 * 1024;  // bytes of x that stay in L2 while the strips pass
constexpr int64_t kUnsharedInputs = 16384;   // values that one thread prepares sooner than it could share them out

// `Input` is float, or RoundedGroup for integer dot products.
template <class Element, class Input>
class LinearCall {
  static constexpr bool kInteger = std::is_same_v<Input, RoundedGroup>;
  static constexpr int kRows = kInteger ? kIntegerRows : kFloatRows;

 public:
  explicit LinearCall(const Linear& problem)
      : m_(problem),
        w_(problem.weights),
        rows_(problem.live),
        padded_(kStreams * w_.steps * kPerWord<Element>),
        row_size_(kInteger ? padded_ / kGroup : padded_) {}

  void run(Team& team) {
    const int64_t rows = rows_.size(), strips = ceil_div(m_.columns, kStrip);
    static thread_local std::vector<Input> scratch;
    scratch.resize(std::max<size_t>(scratch.size(), rows * row_size_));
    inputs_.resize(rows);
    const auto prepare_rows = [&, to = scratch.data()](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) inputs_[i] = prepare(rows_[i], to + i * row_size_);
    };
    if (rows * m_.depth <= kUnsharedInputs) prepare_rows(0, rows);
    else team.share(rows, prepare_rows);

    const int64_t block = kRows * std::max<int64_t>(6, kInputBlock / (kRows * row_size_ * sizeof(Input)));
    team.share(ceil_div(rows, block) * strips, [&](int64_t begin, int64_t end) {
      // A task is one strip against one block of rows.
      for (int64_t index = begin / strips; index * strips < end; ++index) {
        const int64_t first = index * block, offset = index * strips;
        multiply(first, std::min(block, rows - first), std::max<int64_t>(begin - offset, 0),
                 std::min(end - offset, strips));
      }
    });
  }

 private:
  const Input* prepare(int64_t row, Input* to) const {
    if constexpr (kInteger) {
      static thread_local std::vector<float> floats;
      floats.resize(std::max<size_t>(floats.size(), padded_));
      round_inputs<Element>(activate(row, floats.data()), to, row_size_);
      return to;
    } else {
      return activate(row, to);
    }
  }

  const float* activate(int64_t row, float* to) const {
    const float* x = m_.x + row * m_.depth * (1 + m_.gated);
    if (m_.gated) swiglu(x, to, m_.depth);
    else if (m_.norm) rms_norm(x, m_.norm, m_.eps, to, m_.depth);
    else if (m_.depth == padded_) return x;
    else std::copy_n(x, m_.depth, to);
    std::fill(to + m_.depth, to + padded_, 0.f);
    return to;
  }

  void multiply(int64_t first, int rows, int64_t begin, int64_t end) const {
    const int tiles = ceil_div(rows, kRows), shortest = rows / tiles, taller = rows % tiles;
    // One tile streams its own strip. Several each fetch a share of the next, so memory never idles.
    constexpr int64_t kStep = kStripPanels * kLine;
    const int64_t lead = tiles == 1 ? kStreamAhead : w_.steps * kStep, stride = ceil_div(kStep, tiles);
    alignas(kLine) StripSums sums[kRows];
    for (int64_t strip = begin; strip < end; ++strip) {
      for (int t = 0, row = 0; t < tiles; row += shortest + (t++ < taller)) {
        const Prefetch ahead{reinterpret_cast<const char*>(w_.strip(strip)) + lead + t * stride * w_.steps, stride};
        const int height = shortest + (t < taller);
        with_rows<kRows>(height, [&](auto Rows) {
          strip_products<Element, Rows>(w_, strip, &inputs_[first + row], sums, ahead);
        });
        for (int r = 0; r < height; ++r) finish(sums[r], rows_[first + row + r], strip * kStrip);
      }
    }
  }

  SPECJAX_INLINE void finish(const float* sums, int64_t row, int64_t column) const {
    const int64_t place = row * m_.columns + column;
    for_vectors(std::min<int64_t>(kStrip, m_.columns - column), [&](int64_t at, auto lanes) {
      Floats value = load<Floats>(sums + at);
      if constexpr (std::is_same_v<Element, int8_t>) value *= load<Floats>((const float*)w_.scales + column + at);
      if (m_.bias) value += load_some(m_.bias + column + at, lanes);
      if (m_.residual) value += load_some(m_.residual + place + at, lanes);
      store_some(m_.out + place + at, value, lanes);
    });
  }

  const Linear& m_;
  const Weights& w_;
  const std::vector<int64_t>& rows_;
  const int64_t padded_, row_size_;  // the depth of the weights, and of a row of `Input`
  std::vector<const Input*> inputs_;
};

template <class Element, class Input = float>
void linear(const Linear& problem, Team& team) {
  LinearCall<Element, Input>(problem).run(team);
}

}  // namespace specjax
