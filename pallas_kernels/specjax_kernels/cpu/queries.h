// A batch of queries over a paged pool, and the units of work that it is cut into.
#pragma once

#include <algorithm>
#include <cstdint>

namespace specjax {

// The fields are those of `Pool` in pages.py and of `Rows` in rows.py.
struct Queries {
  const float* q;       // [tokens][heads][dim]
  const void* pool;     // [pages][kv_heads][page_size][key, then value]
  const float* scales;  // [pages][kv_heads][page_size][2], for a pool of int8
  const int32_t *table, *lengths, *starts, *counts;
  const int32_t* offsets;  // null if each request has `width` tokens
  int64_t tokens, heads, dim, pages, kv_heads, page_size, batch, table_width, width;
  int64_t window;  // 0 if there is none

  int64_t group() const { return heads / kv_heads; }
  int64_t offset(int64_t request) const { return offsets ? offsets[request] : request * width; }
  int64_t length(int64_t request) const { return std::min<int64_t>(lengths[request], table_width * page_size); }

  // Queries that would lie outside the run of tokens are left out.
  int64_t count(int64_t request) const {
    return offset(request) < 0 ? 0 : std::min<int64_t>({counts[request], width, tokens - offset(request)});
  }
};

// Some of one request's queries, for all the query heads of one KV head. Each query head is one row.
//
// Its keys are the request's tokens, or the selected ones, in order of position.
struct Unit {
  int64_t request, kv_head, first_query, rows;
  int64_t keys;              // how many lie at or before its last query
  int64_t skipped = 0;       // how many of them lie before its first query's window
  const int32_t* positions;  // of the selected keys, or null
  int64_t phase = 0;         // how many keys of its first segment were in earlier calls

  // Takes the request's queries from `first` to `last`, over `available` keys.
  Unit(const Queries& a, int64_t request, int64_t kv_head, int64_t first, int64_t last, int64_t available,
       const int32_t* positions)
      : request(request),
        kv_head(kv_head),
        first_query(first),
        rows((last - first) * a.group()),
        keys(available),
        positions(positions) {
    keys = keys_before(a.starts[request] + last);
    skipped = keys_before_window(a, a.starts[request] + first);
  }

  bool empty() const { return keys <= skipped; }

  int64_t keys_before(int64_t position) const {
    return positions ? std::lower_bound(positions, positions + keys, position) - positions
                     : std::min(keys, position);
  }

  int64_t keys_before_window(const Queries& a, int64_t position) const {
    return a.window ? std::max<int64_t>(0, keys_before(position - a.window + 1)) : 0;
  }
};

}  // namespace specjax
