// The positions of each row's highest scores, in ascending order, in time linear in the row.
#pragma once

#include <functional>
#include <vector>

#include "simd.h"
#include "threads.h"

namespace specjax {

struct Top {
  const float* scores;              // [rows][context], none negative
  const int32_t *lengths, *counts;  // [rows]
  int32_t* out;                     // [rows][size]
  int64_t rows, context, size;
};

// Floats that are not negative order as their bits do. A histogram of the top bits leaves few to compare.
inline void top_of_row(const uint32_t* bits, int64_t length, int64_t count, int32_t* out) {
  constexpr int kShift = 20;
  int32_t histogram[1 << (32 - kShift)] = {};
  for (int64_t i = 0; i < length; ++i) ++histogram[bits[i] >> kShift];
  uint32_t bucket = std::size(histogram) - 1;
  int64_t missing = count;
  for (; histogram[bucket] < missing; --bucket) missing -= histogram[bucket];

  std::vector<uint32_t> close(histogram[bucket] + 1);
  for (int64_t i = 0, found = 0; i < length; ++i) {
    close[found] = bits[i];
    found += bits[i] >> kShift == bucket;
  }
  close.pop_back();
  std::nth_element(close.begin(), close.begin() + missing - 1, close.end(), std::greater<>());
  const uint32_t least = close[missing - 1];
  int64_t ties = std::count(close.begin(), close.begin() + missing, least);

  for (int64_t i = 0, taken = 0; taken < count; ++i) {
    out[taken] = i;
    taken += bits[i] > least;
    if (bits[i] == least && ties-- > 0) ++taken;
  }
}

inline void top_positions(const Top& t, Team& team) {
  team.share(t.rows, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      const int64_t length = std::clamp<int64_t>(t.lengths[row], 0, t.context);
      const int64_t count = std::clamp<int64_t>(t.counts[row], 0, std::min(length, t.size));
      int32_t* out = t.out + row * t.size;
      if (count) top_of_row(reinterpret_cast<const uint32_t*>(t.scores) + row * t.context, length, count, out);
      std::fill(out + count, out + t.size, -1);
    }
  });
}

}  // namespace specjax
