// Stores new keys and values in their pages, by the rules of `write` in pages.py.
#pragma once

#include <cfloat>

#include "inputs.h"
#include "queries.h"

namespace specjax {

template <class Element>
SPECJAX_INLINE void store_elements(Element* to, Floats values, int64_t lanes) {
  if constexpr (std::is_same_v<Element, float>) {
    store_some(to, values, lanes);
  } else if constexpr (std::is_same_v<Element, int8_t>) {  // As in XLA, NaN becomes 0 and the rest saturates.
    using Bytes = int8_t __attribute__((vector_size(kLanes)));
    const Floats whole = nearest(clamp(values == values ? values : Floats{}, -128, 127));
    const Bytes bytes = __builtin_convertvector(__builtin_convertvector(whole, Ints), Bytes);
    std::memcpy(to, &bytes, lanes);
  } else {
    using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));
    const Halves halves = __builtin_convertvector(round_to_bfloat16(values), Halves);
    std::memcpy(to, &halves, lanes * sizeof(Element));
  }
}

// Stores the key or the value whose channels `read(at, lanes)` gives. In int8 it returns their scale.
template <class Element, class Read>
SPECJAX_INLINE float store_channels(Element* to, int64_t dim, Read read) {
  if constexpr (!std::is_same_v<Element, int8_t>) {
    for_vectors(dim, [&](int64_t at, auto lanes) { store_elements(to + at, read(at, lanes), lanes); });
    return 1;
  } else {
    Floats largest{}, nans{};
    for_vectors(dim, [&](int64_t at, auto lanes) {
      const Floats channels = read(at, lanes);
      largest = maximum(maximum(channels, -channels), largest), nans += channels - channels;
    });
    const float scale = largest_lane(largest) * (1.f / 127) + sum_of_lanes(nans), step = scale > 0 ? scale : 1;
    for_vectors(dim, [&](int64_t at, auto lanes) { store_elements(to + at, read(at, lanes) / step, lanes); });
    return scale;
  }
}

// `a.q` holds the keys. `a.pool` is written, and so are the `scales` of a pool of int8.
template <class Element>
void write_tokens(const Queries& a, const float* values, float* scales) {
  const float largest = std::is_same_v<Element, float> ? FLT_MAX : 0x1.FEp127f;
  for (int64_t request = 0; request < a.batch; ++request) {
    for (int64_t i = 0; i < a.count(request); ++i) {
      const int64_t position = a.starts[request] + i, entry = position / a.page_size;
      const int64_t page = position >= 0 && entry < a.table_width ? a.table[request * a.table_width + entry] : -1;
      for (int64_t head = 0; page >= 0 && page < a.pages && head < a.kv_heads; ++head) {
        const int64_t from = ((a.offset(request) + i) * a.kv_heads + head) * a.dim;
        const int64_t slot = (page * a.kv_heads + head) * a.page_size + position % a.page_size;
        for (const bool is_value : {false, true}) {
          const int64_t half = 2 * slot + is_value;
          const float scale = store_channels((Element*)a.pool + half * a.dim, a.dim, [&](int64_t at, auto lanes) {
            const Floats key = load_some(a.q + from + at, lanes), value = load_some(values + from + at, lanes);
            const Ints fits = (key <= largest) & (key >= -largest) & (value <= largest) & (value >= -largest);
            return is_value ? (fits ? value : Floats{}) : (fits ? key : splat(NAN));
          });
          if (scales) scales[half] = scale;
        }
      }
    }
  }
}

}  // namespace specjax
