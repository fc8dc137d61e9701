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
using Heads = ffi::BufferR4<ffi::F32>;
using Table = ffi::BufferR2<ffi::S32>;

Queries describe(Heads q, ffi::AnyBuffer pool, Table table, PerRow lengths, PerRow starts, PerRow counts) {
  const auto queries = q.dimensions(), pages = pool.dimensions();
  return {q.typed_data(),      pool.untyped_data(), table.typed_data(), lengths.typed_data(),
          starts.typed_data(), counts.typed_data(), queries[0],         queries[1],
          queries[2],          queries[3],          pages[0],           pages[1],
          pages[2],            table.dimensions()[1]};
}

// A selection may follow the rows.
ffi::Error run_attention(Heads q, ffi::AnyBuffer pool, Table table, PerRow lengths, PerRow starts,
                         PerRow counts, ffi::RemainingArgs more, ffi::Result<Heads> out,
                         ffi::ResultBufferR3<ffi::F32> logsumexp) {
  Attention problem{describe(q, pool, table, lengths, starts, counts), nullptr, 0, 0, out->typed_data(),
                    logsumexp->typed_data()};
  if (!more.empty()) {
    const auto selected = more.get<ffi::BufferR3<ffi::S32>>(0);
    if (!selected.has_value()) return selected.error();
    problem.selected = selected->typed_data();
    problem.lists = selected->dimensions()[1];
    problem.list_size = selected->dimensions()[2];
  }
  (pool.element_type() == ffi::F32 ? attention<float> : attention<Bfloat16>)(problem, *team);
  return ffi::Error::Success();
}

ffi::Error run_scores(Heads q, ffi::AnyBuffer pool, Table table, PerRow lengths, PerRow starts, PerRow counts,
                      ffi::BufferR3<ffi::F32> logsumexp, bool largest, ffi::ResultBufferR3<ffi::F32> out) {
  const Scores problem{describe(q, pool, table, lengths, starts, counts), logsumexp.typed_data(),
                       out->typed_data(), largest};
  (pool.element_type() == ffi::F32 ? token_scores<float> : token_scores<Bfloat16>)(problem, *team);
  return ffi::Error::Success();
}

ffi::Error run_top(ffi::BufferR2<ffi::F32> scores, PerRow lengths, PerRow counts, ffi::Result<Table> out) {
  top_positions({scores.typed_data(), lengths.typed_data(), counts.typed_data(), out->typed_data(),
                 scores.dimensions()[0], scores.dimensions()[1], out->dimensions()[1]},
                *team);
  return ffi::Error::Success();
}

auto bind_queries() {
  return ffi::Ffi::Bind().Arg<Heads>().Arg<ffi::AnyBuffer>().Arg<Table>().Arg<PerRow>().Arg<PerRow>().Arg<PerRow>();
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
                              bind_queries().RemainingArgs().Ret<Heads>().Ret<ffi::BufferR3<ffi::F32>>());

XLA_FFI_DEFINE_HANDLER_SYMBOL(
    specjax_scores, run_scores,
    bind_queries().Arg<ffi::BufferR3<ffi::F32>>().Attr<bool>("largest").Ret<ffi::BufferR3<ffi::F32>>());

XLA_FFI_DEFINE_HANDLER_SYMBOL(
    specjax_top, run_top,
    ffi::Ffi::Bind().Arg<ffi::BufferR2<ffi::F32>>().Arg<PerRow>().Arg<PerRow>().Ret<Table>());

}  // namespace specjax
