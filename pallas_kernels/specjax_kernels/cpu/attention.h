// Paged multi-query attention with an online softmax, over all tokens or selected ones.
//
// Keys are taken in blocks and segments at fixed positions, and folded in order. A query's result is
// therefore the same bits alone, among drafts or in a prefill chunk, on any number of threads, and
// whether its keys come in one call or in several.
#pragma once

#include "emitted.h"
#include "keys.h"
#include "threads.h"

namespace specjax {

// The sums that one call leaves for the next, which has the same queries and the keys that follow.
//
// Each query head has those of all the segments but its last, and then those of the last, which may be unfinished.
struct Carried {
  enum Part { kFolded, kLast };
  float* sums;  // [tokens][heads][size], or null
  int64_t size;
  const int32_t* keys;  // [batch]: how many the earlier calls had

  bool has_keys(const Unit& unit) const { return sums && keys[unit.request]; }
  float* at(int64_t query, Part part) const { return sums + query * size + part * size / 2; }
};

struct Attention {
  Queries queries;
  const int32_t* selected;  // [batch][lists][list_size]
  int64_t lists;            // one for each KV head, one for them all, or none if every token is read
  int64_t list_size;
  float* out;        // [tokens][heads][dim]
  float* logsumexp;  // [tokens][heads]
  Scoring scoring;   // never with a selection
  Carried carried;   // never with a selection or a window
};

constexpr int kUnitRows = 192;  // query rows that share one pass over the keys

// One thread's scratch space, and the work that it does there.
template <class Element>
class Attender : KeyReader<Element> {
  using KeyReader<Element>::a_, KeyReader<Element>::tokens_;
  // One load of bfloat16 values fills two vectors. Four vectors of int8 would leave too few registers.
  static constexpr int kHalves = kScaled<Element> ? 1 : kPerWord<Element>;
  static constexpr int kChannelsPerLoad = kLanes * kHalves, kLoadBytes = kChannelsPerLoad * sizeof(Element);
  static constexpr int kMostChannels = std::min(64, 4 * kChannelsPerLoad);  // in one tile
  static constexpr int64_t in_tiles(int64_t dim) { return ceil_div(dim, kMostChannels) * kMostChannels; }

 public:
  Attender(const Queries& a, const Carried& carried)
      : KeyReader<Element>(a, 2 * a.dim, a.dim + in_tiles(a.dim)),
        channels(in_tiles(a.dim)),
        carried_(carried),
        padded_(channels == a.dim ? 0 : kBlock * (a.dim + channels)) {}

  const int64_t channels;  // the head size, rounded up to whole tiles

  void segment(const Unit& unit, int64_t index, Sums& sums, KeptWeights* kept, const Unit* next = nullptr) {
    this->next_ = next;
    kept_ = kept;
    if (index == 0 && unit.phase) load_sums(unit, Carried::kLast, sums);
    else sums.reset(unit.rows, channels);
    this->for_each_tile(
        unit, index, [&] { pad_values(); },
        [&](auto Rows, int64_t row, int64_t first, auto ahead) { attend_block<Rows>(row, first, sums, ahead); });
  }

  // Starts a unit's total with the segments that earlier calls finished.
  void start(const Unit& unit, Sums& total, Sums& scratch) const {
    if (!carried_.has_keys(unit)) return total.reset(unit.rows, channels);
    load_sums(unit, Carried::kFolded, total);
    if (unit.phase) return;
    load_sums(unit, Carried::kLast, scratch);
    total.fold(scratch);
  }

  void carry(const Unit& unit, Sums& folded, Sums& last) const {
    for (int64_t r = 0; carried_.sums && r < unit.rows; ++r) {
      const int64_t query = this->query_index(unit, r);
      std::copy_n(folded.values(r), folded.row_size(), carried_.at(query, Carried::kFolded));
      std::copy_n(last.values(r), last.row_size(), carried_.at(query, Carried::kLast));
    }
  }

  void finish(const Unit& unit, Sums& sums, const Attention& problem) const {
    for (int64_t r = 0; r < unit.rows; ++r) {
      const float total = sums.total(r);
      if (total == 0) continue;
      const int64_t at = this->query_index(unit, r);
      for (int64_t d = 0; d < a_.dim; ++d) {
        const int64_t within = d % kChannelsPerLoad;  // A load's even channels lie before its odd ones.
        const int64_t stored = d - within + within % kHalves * kLanes + within / kHalves;
        problem.out[at * a_.dim + d] = sums.values(r)[stored] / total;
      }
      problem.logsumexp[at] = sums.top(r) * float(M_LN2) + std::log(total);
    }
  }

 private:
  void load_sums(const Unit& unit, Carried::Part part, Sums& sums) const {
    sums.reset(unit.rows, channels);
    for (int64_t r = 0; r < unit.rows; ++r) {
      std::copy_n(carried_.at(this->query_index(unit, r), part), sums.row_size(), sums.values(r));
    }
  }

  // An unusual head size is copied, so that whole tiles never read past a token.
  void pad_values() {
    for (int j = 0; !padded_.empty() && j < kBlock; ++j) {
      Element* copy = &padded_[j * (a_.dim + channels)];
      std::copy_n(tokens_[j] + a_.dim, a_.dim, copy + a_.dim);
      tokens_[j] = copy;
    }
  }

  // Adds the block's values, read where they lie, under each row's weights.
  template <int Rows>
  __attribute__((noinline)) void add_values(const float (&weights)[Rows][kBlock], const float* keep,
                                            float* const* totals, const char* const* ahead) {
    constexpr int Loads = std::min(side_by_side(Rows * kHalves), kMostChannels / kChannelsPerLoad);
    constexpr int Vectors = Loads * kHalves;
    const float* x[Rows];
    SPECJAX_UNROLL for (int r = 0; r < Rows; ++r) x[r] = weights[r];
    for (int64_t channel = 0; channel < a_.dim; channel += Vectors * kLanes) {
      const int64_t offset = a_.dim + channel;
      const char* const* fetch = ahead + channel * sizeof(Element) * kBlock / kLine;
      Floats sums[Rows][Vectors];
      SPECJAX_UNROLL for (int r = 0; r < Rows; ++r) {
        SPECJAX_UNROLL for (int v = 0; v < Vectors; ++v) {
          sums[r][v] = load<Floats>(totals[r] + channel + v * kLanes) * keep[r];
        }
      }
      for (int j = 0; j < kBlock; ++j) {
        SPECJAX_UNROLL for (size_t byte = 0; byte < Loads * kLoadBytes; byte += kLine) {
          __builtin_prefetch(fetch[(j * Loads * kLoadBytes + byte) / kLine]);
        }
        const Element* value = tokens_[j] + offset;
        add_products(sums, x, j, [&](int v) {
          const Element* from = value + v / kHalves * kChannelsPerLoad;
          if constexpr (kScaled<Element>) return widen(from);
          else return unpack<Element>(reinterpret_cast<const Word*>(from), v % kHalves);
        });
      }
      SPECJAX_UNROLL for (int r = 0; r < Rows; ++r) {
        SPECJAX_UNROLL for (int v = 0; v < Vectors; ++v) store(totals[r] + channel + v * kLanes, sums[r][v]);
      }
    }
  }

  template <int Rows>
  void attend_block(int64_t row, int64_t first_key, Sums& sums, const char* const* ahead) {
    alignas(kLine) float scores[Rows][kBlock];
    float keep[Rows], *totals[Rows];
    this->template score<Rows>(row, scores, ahead);
    for (int r = 0; r < Rows; ++r) {
      this->mask(row + r, first_key, scores[r]);
      keep[r] = sums.weigh(row + r, scores[r], this->scale_);
      if (kept_) kept_->keep(row + r, first_key, scores[r], sums.top(row + r));
      if constexpr (kScaled<Element>) this->multiply(scores[r], this->value_scales_);
      totals[r] = sums.values(row + r);
    }
    add_values<Rows>(scores, keep, totals, ahead + this->key_lines());
  }

  const Carried carried_;
  std::vector<Element> padded_;
  KeptWeights* kept_ = nullptr;
};

// Keeps the positions of each list that lie within its row, and sorts them, so that a query sees a range of them.
inline std::vector<std::vector<int32_t>> tidy_selection(const Attention& problem) {
  const Queries& a = problem.queries;
  std::vector<std::vector<int32_t>> lists(a.batch * problem.lists);
  for (size_t i = 0; i < lists.size(); ++i) {
    const int64_t request = i / problem.lists, length = a.length(request);
    if (a.count(request) <= 0) continue;
    const int32_t* given = problem.selected + i * problem.list_size;
    std::vector<int32_t>& list = lists[i];
    list.assign(given, given + problem.list_size);
    list.erase(std::remove_if(list.begin(), list.end(), [&](int32_t at) { return at < 0 || at >= length; }),
               list.end());
    if (!std::is_sorted(list.begin(), list.end())) std::sort(list.begin(), list.end());
  }
  return lists;
}

inline std::vector<Unit> list_units(const Attention& problem, const std::vector<std::vector<int32_t>>& lists) {
  const Queries& a = problem.queries;
  // One unit emits all of a KV head's scores, so it must have all the queries.
  const int64_t queries = problem.scoring.out ? a.width : std::max<int64_t>(1, kUnitRows / a.group());
  std::vector<Unit> units;
  for (int64_t request = 0; request < a.batch; ++request) {
    for (int64_t head = 0; head < a.kv_heads; ++head) {
      const auto* list = lists.empty() ? nullptr : &lists[request * problem.lists + head % problem.lists];
      for (int64_t first = 0; first < a.count(request); first += queries) {
        const int64_t last = std::min(a.count(request), first + queries);
        Unit unit(a, request, head, first, last, list ? int64_t(list->size()) : a.length(request),
                  list ? list->data() : nullptr);
        if (problem.carried.sums) unit.phase = uint32_t(problem.carried.keys[request]) % kSegment / kBlock * kBlock;
        if (!unit.empty()) units.push_back(unit);
      }
    }
  }
  return units;
}

inline int64_t segments(const Unit& unit) { return ceil_div(unit.phase + unit.keys, kSegment); }

template <class Element>
void attention(const Attention& problem, Team& team) {
  const Queries& a = problem.queries;
  std::fill_n(problem.out, a.tokens * a.heads * a.dim, 0.f);
  std::fill_n(problem.logsumexp, a.tokens * a.heads, -INFINITY);
  const Scoring& scoring = problem.scoring;
  std::fill_n(scoring.out, a.batch * a.kv_heads * scoring.size, 0.f);
  const auto lists = tidy_selection(problem);
  const std::vector<Unit> units = list_units(problem, lists);

  // With too few units to keep the team busy, their segments are computed side by side first.
  std::vector<std::pair<const Unit*, int64_t>> shares;
  std::vector<int64_t> first_share;
  const bool split = int64_t(units.size()) < 8 * team.size() &&
                     std::any_of(units.begin(), units.end(), [](auto& u) { return u.keys - u.skipped > kSegment; });
  for (size_t u = 0; split && u < units.size(); ++u) {
    first_share.push_back(shares.size());
    for (int64_t s = units[u].skipped / kSegment; s < segments(units[u]); ++s) {
      shares.emplace_back(&units[u], s);
    }
  }
  std::vector<Sums> ready(shares.size());
  std::vector<KeptWeights> all_kept(split && scoring.out ? units.size() : 0);
  for (size_t u = 0; u < all_kept.size(); ++u) all_kept[u].reset(units[u], scoring);
  if (split) {
    team.share(shares.size(), [&](int64_t begin, int64_t end) {
      Attender<Element> attender(a, problem.carried);
      for (int64_t i = begin; i < end; ++i) {
        const auto [unit, index] = shares[i];
        attender.segment(*unit, index, ready[i], scoring.out ? &all_kept[unit - units.data()] : nullptr);
      }
    });
  }

  team.share(units.size(), [&](int64_t begin, int64_t end) {
    Attender<Element> attender(a, problem.carried);
    Sums total, part;
    KeptWeights own;
    for (int64_t u = begin; u < end; ++u) {
      KeptWeights* kept = !scoring.out ? nullptr : split ? &all_kept[u] : &own;
      if (kept == &own) own.reset(units[u], scoring);
      attender.start(units[u], total, part);
      const int64_t first = units[u].skipped / kSegment;
      for (int64_t s = first; s < segments(units[u]); ++s) {
        if (!split) attender.segment(units[u], s, part, kept, u + 1 < end ? &units[u + 1] : nullptr);
        Sums& latest = split ? ready[first_share[u] + s - first] : part;
        if (s + 1 == segments(units[u])) attender.carry(units[u], total, latest);
        total.fold(latest);
      }
      attender.finish(units[u], total, problem);
      const int64_t head = units[u].request * a.kv_heads + units[u].kv_head;
      if (kept) kept->emit(total, scoring.largest, scoring.out + head * scoring.size, scoring.size);
    }
  });
}

}  // namespace specjax
