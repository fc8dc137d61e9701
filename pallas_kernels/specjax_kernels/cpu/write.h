// Stores new keys and values in their pages, by the rules of `write` in pages.py.
#pragma once

#include <cfloat>

#include "inputs.h"
#include "queries.h"

namespace specjax {

template <class Element>
SPECJAX_INLINE void store_elements(Element* to, Floats values, int64_t lanes) {
  if constexpr (std::is_same_v<Element, float>) return store_some(to, values, lanes);
  using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));
  const Halves halves = __builtin_convertvector(round_to_bfloat16(values), Halves);
  std::memcpy(to, &halves, lanes * sizeof(Element));
}

// `a.q` holds the keys, and `a.pool` is written.
template <class Element>
void write_tokens(const Queries& a, const float* values) {
  const float largest = std::is_same_v<Element, float> ? FLT_MAX : 0x1.FEp127f;
  for (int64_t request = 0; request < a.batch; ++request) {
    for (int64_t i = 0; i < a.count(request); ++i) {
      const int64_t position = a.starts[request] + i, entry = position / a.page_size;
      const int64_t page = position >= 0 && entry < a.table_width ? a.table[request * a.table_width + entry] : -1;
      for (int64_t head = 0; page >= 0 && page < a.pages && head < a.kv_heads; ++head) {
        const int64_t from = ((a.offset(request) + i) * a.kv_heads + head) * a.dim;
        Element* to = (Element*)a.pool + ((page * a.kv_heads + head) * a.page_size + position % a.page_size) * 2 * a.dim;
        for_vectors(a.dim, [&](int64_t at, auto lanes) {
          const Floats key = load_some(a.q + from + at, lanes), value = load_some(values + from + at, lanes);
          const Ints fits = (key <= largest) & (key >= -largest) & (value <= largest) & (value >= -largest);
          store_elements(to + at, fits ? key : splat(NAN), lanes);
          store_elements(to + a.dim + at, fits ? value : Floats{}, lanes);
        });
      }
    }
  }
}

}  // namespace specjax
