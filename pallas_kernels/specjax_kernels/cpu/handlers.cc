// The kernels as XLA custom calls. bfloat16 KV travels as unsigned integers, which XLA moves untouched.
#include <sys/mman.h>

#include <algorithm>
#include <cstring>
#include <string_view>

#include "attention.h"
#include "linear.h"
#include "quantize.h"
#include "scores.h"
#include "top.h"
#include "write.h"
#include "xla/ffi/api/ffi.h"

namespace ffi = xla::ffi;

namespace specjax {
namespace {

// Never destroyed: its threads outlive the interpreter's shutdown.
Team* team = nullptr;

// An empty buffer stands for an argument that is absent.
template <class Buffer>
auto data_or_null(Buffer buffer) {
  return buffer.element_count() ? buffer.typed_data() : nullptr;
}

// On small pages, a long read costs a walk of the page tables every few lines, and a first write costs a fault
// every few lines. The advice is harmless to the buffer's neighbours, so it covers whole huge pages.
void ask_for_huge_pages([[maybe_unused]] ffi::AnyBuffer buffer) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kHugePage = 2 << 20;
  const uintptr_t start = reinterpret_cast<uintptr_t>(buffer.untyped_data());
  const uintptr_t first = start & -kHugePage, last = (start + buffer.size_bytes() + kHugePage - 1) & -kHugePage;
  if (buffer.size_bytes() >= kHugePage / 4) madvise(reinterpret_cast<void*>(first), last - first, MADV_HUGEPAGE);
#endif
}

using Matrix = ffi::BufferR2<ffi::F32>;
using Vector = ffi::BufferR1<ffi::F32>;
using Zeros = ffi::BufferR3<ffi::U8>;

Weights unrounded(ffi::AnyBuffer words) {
  return {static_cast<const Word*>(words.untyped_data()), nullptr, nullptr, words.dimensions()[1], words.dimensions()[2], 1};
}

Weights rounded(ffi::AnyBuffer words, ffi::AnyBuffer scales, Zeros zeros) {
  const Weights w = unrounded(words);
  return {w.words, scales.untyped_data(), data_or_null(zeros), w.strips, w.steps, scales.dimensions()[1],
          scales.element_type() == ffi::F32};
}

// A matrix as XLA passes it.
struct Packed {
  ffi::AnyBuffer words, scales;
  Zeros zeros;
  std::string_view levels;

  bool is_rounded() const { return scales.element_count(); }

  Weights from_strip(int64_t first) const {
    Weights w = is_rounded() ? rounded(words, scales, zeros) : unrounded(words);
    const int64_t groups = first * w.groups * kStrip;
    w.words = w.strip(first);
    if (w.scales) w.scales = static_cast<const char*>(w.scales) + groups * ffi::ByteWidth(scales.element_type());
    if (w.zeros) w.zeros += groups;
    return w;
  }

  auto kernel(bool integer_dots) const {
    return levels == "int4"   ? integer_dots ? linear<Int4, RoundedGroup> : linear<Int4>
           : levels == "int8" ? integer_dots ? linear<int8_t, RoundedGroup> : linear<int8_t>
           : levels == "fp8"  ? linear<Fp8>
           : words.element_type() == ffi::F32 ? linear<float> : linear<Bfloat16>;
  }
};

// Lists each group's rows. A row that is in none costs nothing, and gives zeros.
template <class GroupOf>
std::vector<std::vector<int64_t>> rows_by_group(ffi::AnyBuffer out, int64_t groups, GroupOf group_of) {
  ask_for_huge_pages(out);  // XLA maps a large program's temporaries afresh for each run.
  std::vector<std::vector<int64_t>> rows(groups);
  const int64_t columns = out.dimensions()[1];
  for (int64_t row = 0; row < out.dimensions()[0]; ++row) {
    if (const int64_t group = group_of(row); group >= 0 && group < groups) rows[group].push_back(row);
    else std::fill_n(out.typed_data<float>() + row * columns, columns, 0.f);
  }
  return rows;
}

ffi::Error run_linear(Matrix x, ffi::AnyBuffer words, ffi::AnyBuffer scales, Zeros zeros, ffi::BufferR1<ffi::PRED> live,
                      Vector norm, Vector bias, Matrix residual, float eps, bool gated, bool integer_dots,
                      std::string_view levels, ffi::Result<ffi::AnyBuffer> out) {
  const Packed matrix{words, scales, zeros, levels};
  const auto rows = rows_by_group(*out, 1, [&](int64_t row) { return live.typed_data()[row] ? 0 : -1; });
  matrix.kernel(integer_dots)({x.typed_data(), matrix.from_strip(0), rows[0], data_or_null(norm), data_or_null(bias),
                               data_or_null(residual), out->typed_data<float>(), x.dimensions()[1] / (1 + gated),
                               out->dimensions()[1], eps, gated},
                              *team);
  return ffi::Error::Success();
}

ffi::Error run_experts(Matrix x, ffi::AnyBuffer words, ffi::AnyBuffer scales, Zeros zeros, ffi::BufferR1<ffi::S32> experts,
                       int64_t count, bool gated, bool integer_dots, std::string_view levels,
                       ffi::Result<ffi::AnyBuffer> out) {
  const Packed matrix{words, scales, zeros, levels};
  const auto rows = rows_by_group(*out, count, [&](int64_t row) { return experts.typed_data()[row]; });
  for (int64_t expert = 0; expert < count; ++expert) {
    if (rows[expert].empty()) continue;
    matrix.kernel(integer_dots)({x.typed_data(), matrix.from_strip(expert * (words.dimensions()[1] / count)), rows[expert],
                                 nullptr, nullptr, nullptr, out->typed_data<float>(), x.dimensions()[1] / (1 + gated),
                                 out->dimensions()[1], 0.f, gated},
                                *team);
  }
  return ffi::Error::Success();
}

// Copies out some columns' words, in the order of their depth. To gather bfloat16, XLA would widen all of it.
ffi::Error run_take(ffi::AnyBuffer words, ffi::BufferR1<ffi::S32> columns, ffi::ResultBufferR2<ffi::U32> out) {
  const Weights w = unrounded(words);
  uint32_t* to = out->typed_data();
  for (size_t i = 0; i < columns.element_count(); ++i) {
    const int64_t column = std::clamp<int64_t>(columns.typed_data()[i], 0, w.strips * kStrip - 1);
    const Word* from = w.strip(column / kStrip) + column % kStrip;
    for (int64_t word = 0; word < w.steps * kStreams; ++word)
      std::memcpy(to++, from + word % kStreams * w.stream_words() + word / kStreams * kStrip, sizeof(Word));
  }
  return ffi::Error::Success();
}

ffi::Error run_quantize(ffi::AnyBuffer words, Vector factors, ffi::Result<ffi::AnyBuffer> levels,
                        ffi::Result<ffi::AnyBuffer> scales, ffi::Result<Zeros> zeros) {
  ask_for_huge_pages(*levels);
  const Quantize problem{unrounded(words), rounded(*levels, *scales, *zeros), scales->element_type() == ffi::F32 ? 8 : 4,
                         factors.typed_data(), int64_t(factors.element_count())};
  (words.element_type() == ffi::F32 ? quantize<float> : quantize<Bfloat16>)(problem, *team);
  return ffi::Error::Success();
}

using PerRow = ffi::BufferR1<ffi::S32>;
using Heads = ffi::BufferR3<ffi::F32>;
using PerHead = ffi::BufferR2<ffi::F32>;
using Table = ffi::BufferR2<ffi::S32>;
using Scales = ffi::Buffer<ffi::F32>;

Queries describe(Heads q, ffi::AnyBuffer pool, Scales scales, Table table, PerRow lengths, PerRow starts,
                 PerRow counts, PerRow offsets, int64_t width, int64_t window) {
  const auto queries = q.dimensions(), pages = pool.dimensions(), entries = table.dimensions();
  return {q.typed_data(),      pool.untyped_data(), data_or_null(scales),  table.typed_data(), lengths.typed_data(),
          starts.typed_data(), counts.typed_data(), data_or_null(offsets), queries[0],         queries[1],
          queries[2],          pages[0],            pages[1],              pages[2],           entries[0],
          entries[1],          width,               window};
}

// Calls `body` with a value of the type that the pool's pages hold.
template <class Body>
ffi::Error with_element(ffi::AnyBuffer pool, Body body) {
  switch (pool.element_type()) {
    case ffi::F32: body(float{}); break;
    case ffi::U16: case ffi::BF16: body(Bfloat16{}); break;
    case ffi::S8: body(int8_t{}); break;
    default: return ffi::Error::InvalidArgument("pages must hold float32, bfloat16 or int8");
  }
  return ffi::Error::Success();
}

// The results are the pool's own memory.
ffi::Error run_write(Heads keys, ffi::AnyBuffer, Scales scales, Table table, PerRow lengths, PerRow starts, PerRow counts,
                     PerRow offsets, int64_t width, int64_t window, Heads values, ffi::Result<ffi::AnyBuffer> pool,
                     std::optional<ffi::Result<Scales>> new_scales) {
  const Queries tokens = describe(keys, *pool, scales, table, lengths, starts, counts, offsets, width, window);
  float* to = new_scales ? (*new_scales)->typed_data() : nullptr;
  return with_element(*pool, [&](auto element) { write_tokens<decltype(element)>(tokens, values.typed_data(), to); });
}

// The last result is the memory of the sums that it is given.
ffi::Error run_attention(Heads q, ffi::AnyBuffer pool, Scales scales, Table table, PerRow lengths, PerRow starts,
                         PerRow counts, PerRow offsets, int64_t width, int64_t window,
                         ffi::BufferR3<ffi::S32> selected, PerRow earlier_keys, Heads, bool largest, bool pooled,
                         ffi::Result<Heads> out, ffi::Result<PerHead> logsumexp, ffi::ResultBufferR3<ffi::F32> scores,
                         ffi::Result<Heads> sums) {
  const Attention problem{describe(q, pool, scales, table, lengths, starts, counts, offsets, width, window),
                          selected.typed_data(), selected.dimensions()[1], selected.dimensions()[2],
                          out->typed_data(), logsumexp->typed_data(),
                          {data_or_null(*scores), scores->dimensions()[2], largest, pooled},
                          {data_or_null(*sums), sums->dimensions()[2], earlier_keys.typed_data()}};
  return with_element(pool, [&](auto element) { attention<decltype(element)>(problem, *team); });
}

ffi::Error run_scores(Heads q, ffi::AnyBuffer pool, Scales scales, Table table, PerRow lengths, PerRow starts,
                      PerRow counts, PerRow offsets, int64_t width, int64_t window, PerHead logsumexp, bool largest,
                      ffi::ResultBufferR3<ffi::F32> out) {
  const Scores problem{describe(q, pool, scales, table, lengths, starts, counts, offsets, width, window),
                       logsumexp.typed_data(), out->typed_data(), largest};
  return with_element(pool, [&](auto element) { token_scores<decltype(element)>(problem, *team); });
}

ffi::Error run_top(ffi::BufferR2<ffi::F32> scores, PerRow lengths, PerRow counts, ffi::Result<Table> out) {
  top_positions({scores.typed_data(), lengths.typed_data(), counts.typed_data(), out->typed_data(),
                 scores.dimensions()[0], scores.dimensions()[1], out->dimensions()[1]},
                *team);
  return ffi::Error::Success();
}

auto bind_queries() {
  return ffi::Ffi::Bind()
      .Arg<Heads>()
      .Arg<ffi::AnyBuffer>()
      .Arg<Scales>()
      .Arg<Table>()
      .Arg<PerRow>()
      .Arg<PerRow>()
      .Arg<PerRow>()
      .Arg<PerRow>()
      .Attr<int64_t>("width")
      .Attr<int64_t>("window");
}

ffi::Error zero_live_rows(ffi::BufferR1<ffi::PRED> live, ffi::ResultBuffer<ffi::F32> out) {
  for (size_t row = 0, rows = live.element_count(); row < rows; ++row) {
    const size_t size = out->element_count() / rows;
    if (live.typed_data()[row]) std::fill_n(out->typed_data() + row * size, size, 0.f);
  }
  return ffi::Error::Success();
}

// XLA would zero a new pool. Left untouched, its memory is committed only as pages are used.
ffi::Error leave_untouched(ffi::RemainingRets pools) {
  for (size_t i = 0; i < pools.size(); ++i) ask_for_huge_pages(*pools.get<ffi::AnyBuffer>(i).value());
  return ffi::Error::Success();
}

}  // namespace

extern "C" void specjax_start(int threads) { team = new Team(threads); }
extern "C" int specjax_strip() { return kStrip; }
extern "C" int specjax_streams() { return kStreams; }

XLA_FFI_DEFINE_HANDLER_SYMBOL(specjax_allocate, leave_untouched, ffi::Ffi::Bind().RemainingRets());

XLA_FFI_DEFINE_HANDLER_SYMBOL(specjax_zeros, zero_live_rows,
                              ffi::Ffi::Bind().Arg<ffi::BufferR1<ffi::PRED>>().Ret<ffi::Buffer<ffi::F32>>());

XLA_FFI_DEFINE_HANDLER_SYMBOL(specjax_linear, run_linear,
                              ffi::Ffi::Bind()
                                  .Arg<Matrix>()
                                  .Arg<ffi::AnyBuffer>()
                                  .Arg<ffi::AnyBuffer>()
                                  .Arg<Zeros>()
                                  .Arg<ffi::BufferR1<ffi::PRED>>()
                                  .Arg<Vector>()
                                  .Arg<Vector>()
                                  .Arg<Matrix>()
                                  .Attr<float>("eps")
                                  .Attr<bool>("gated")
                                  .Attr<bool>("integer_dots")
                                  .Attr<std::string_view>("levels")
                                  .Ret<ffi::AnyBuffer>());

XLA_FFI_DEFINE_HANDLER_SYMBOL(specjax_experts, run_experts,
                              ffi::Ffi::Bind()
                                  .Arg<Matrix>()
                                  .Arg<ffi::AnyBuffer>()
                                  .Arg<ffi::AnyBuffer>()
                                  .Arg<Zeros>()
                                  .Arg<PerRow>()
                                  .Attr<int64_t>("count")
                                  .Attr<bool>("gated")
                                  .Attr<bool>("integer_dots")
                                  .Attr<std::string_view>("levels")
                                  .Ret<ffi::AnyBuffer>());

XLA_FFI_DEFINE_HANDLER_SYMBOL(specjax_take, run_take,
                              ffi::Ffi::Bind().Arg<ffi::AnyBuffer>().Arg<PerRow>().Ret<ffi::BufferR2<ffi::U32>>());

XLA_FFI_DEFINE_HANDLER_SYMBOL(
    specjax_quantize, run_quantize,
    ffi::Ffi::Bind().Arg<ffi::AnyBuffer>().Arg<Vector>().Ret<ffi::AnyBuffer>().Ret<ffi::AnyBuffer>().Ret<Zeros>());

XLA_FFI_DEFINE_HANDLER_SYMBOL(specjax_write, run_write,
                              bind_queries().Arg<Heads>().Ret<ffi::AnyBuffer>().OptionalRet<Scales>());

XLA_FFI_DEFINE_HANDLER_SYMBOL(specjax_attention, run_attention,
                              bind_queries()
                                  .Arg<ffi::BufferR3<ffi::S32>>()
                                  .Arg<PerRow>()
                                  .Arg<Heads>()
                                  .Attr<bool>("largest")
                                  .Attr<bool>("pooled")
                                  .Ret<Heads>()
                                  .Ret<PerHead>()
                                  .Ret<ffi::BufferR3<ffi::F32>>()
                                  .Ret<Heads>());

XLA_FFI_DEFINE_HANDLER_SYMBOL(
    specjax_scores, run_scores,
    bind_queries().Arg<PerHead>().Attr<bool>("largest").Ret<ffi::BufferR3<ffi::F32>>());

XLA_FFI_DEFINE_HANDLER_SYMBOL(
    specjax_top, run_top,
    ffi::Ffi::Bind().Arg<ffi::BufferR2<ffi::F32>>().Arg<PerRow>().Arg<PerRow>().Ret<Table>());

}  // namespace specjax
