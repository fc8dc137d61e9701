// The kernels as XLA custom calls. bfloat16 travels as unsigned integers, which XLA moves untouched.
#include <sys/mman.h>

#include "attention.h"
#include "matmul.h"
#include "scores.h"
#include "swiglu.h"
#include "top.h"
#include "xla/ffi/api/ffi.h"

namespace ffi = xla::ffi;

namespace specjax {
namespace {

// Never destroyed: its threads outlive the interpreter's shutdown.
Team* team = nullptr;

ffi::Error run_matmul(ffi::BufferR2<ffi::F32> x, ffi::AnyBuffer weight, ffi::BufferR1<ffi::PRED> live,
                      ffi::ResultBufferR2<ffi::F32> out) {
  const Matmul problem{x.typed_data(),    static_cast<const Word*>(weight.untyped_data()),
                       live.typed_data(), out->typed_data(),
                       x.dimensions()[0], weight.dimensions()[1],
                       weight.dimensions()[2]};
  const auto word = weight.element_type();
  (word == ffi::F32 ? matmul<float> : word == ffi::U32 ? matmul<Bfloat16> : matmul<int8_t>)(problem, *team);
  return ffi::Error::Success();
}

ffi::Error run_swiglu(ffi::BufferR2<ffi::F32> gate_up, ffi::BufferR1<ffi::PRED> live,
                      ffi::ResultBufferR2<ffi::F32> out) {
  const auto shape = out->dimensions();
  swiglu({gate_up.typed_data(), live.typed_data(), out->typed_data(), shape[0], shape[1]}, *team);
  return ffi::Error::Success();
}

using PerRow = ffi::BufferR1<ffi::S32>;
using Heads = ffi::BufferR3<ffi::F32>;
using PerHead = ffi::BufferR2<ffi::F32>;
using Table = ffi::BufferR2<ffi::S32>;
using Scales = ffi::Buffer<ffi::F32>;

// An empty buffer stands for an argument that is absent.
template <class Buffer>
auto data_or_null(Buffer buffer) {
  return buffer.element_count() ? buffer.typed_data() : nullptr;
}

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

ffi::Error run_attention(Heads q, ffi::AnyBuffer pool, Scales scales, Table table, PerRow lengths, PerRow starts,
                         PerRow counts, PerRow offsets, int64_t width, int64_t window,
                         ffi::BufferR3<ffi::S32> selected, ffi::Result<Heads> out, ffi::Result<PerHead> logsumexp) {
  const Attention problem{describe(q, pool, scales, table, lengths, starts, counts, offsets, width, window),
                          selected.typed_data(), selected.dimensions()[1], selected.dimensions()[2],
                          out->typed_data(), logsumexp->typed_data()};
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

// XLA would zero a new pool. Left untouched, its memory is committed only as pages are used.
// Selected tokens lie far apart, and without huge pages each would cost a walk of the page tables.
ffi::Error leave_untouched([[maybe_unused]] ffi::RemainingRets pools) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kHugePage = 2 << 20;
  for (size_t i = 0; i < pools.size(); ++i) {
    const ffi::AnyBuffer pool = *pools.get<ffi::AnyBuffer>(i).value();
    const uintptr_t start = reinterpret_cast<uintptr_t>(pool.untyped_data());
    const uintptr_t first = (start + kHugePage - 1) & -kHugePage, last = (start + pool.size_bytes()) & -kHugePage;
    if (first < last) madvise(reinterpret_cast<void*>(first), last - first, MADV_HUGEPAGE);
  }
#endif
  return ffi::Error::Success();
}

}  // namespace

extern "C" void specjax_start(int threads) { team = new Team(threads); }
extern "C" int specjax_strip() { return kStrip; }

XLA_FFI_DEFINE_HANDLER_SYMBOL(specjax_allocate, leave_untouched, ffi::Ffi::Bind().RemainingRets());

XLA_FFI_DEFINE_HANDLER_SYMBOL(specjax_matmul, run_matmul,
                              ffi::Ffi::Bind()
                                  .Arg<ffi::BufferR2<ffi::F32>>()
                                  .Arg<ffi::AnyBuffer>()
                                  .Arg<ffi::BufferR1<ffi::PRED>>()
                                  .Ret<ffi::BufferR2<ffi::F32>>());

XLA_FFI_DEFINE_HANDLER_SYMBOL(
    specjax_swiglu, run_swiglu,
    ffi::Ffi::Bind().Arg<ffi::BufferR2<ffi::F32>>().Arg<ffi::BufferR1<ffi::PRED>>().Ret<ffi::BufferR2<ffi::F32>>());

XLA_FFI_DEFINE_HANDLER_SYMBOL(specjax_attention, run_attention,
                              bind_queries().Arg<ffi::BufferR3<ffi::S32>>().Ret<Heads>().Ret<PerHead>());

XLA_FFI_DEFINE_HANDLER_SYMBOL(
    specjax_scores, run_scores,
    bind_queries().Arg<PerHead>().Attr<bool>("largest").Ret<ffi::BufferR3<ffi::F32>>());

XLA_FFI_DEFINE_HANDLER_SYMBOL(
    specjax_top, run_top,
    ffi::Ffi::Bind().Arg<ffi::BufferR2<ffi::F32>>().Arg<PerRow>().Arg<PerRow>().Ret<Table>());

}  // namespace specjax
