// The kernels as XLA custom calls. bfloat16 travels as unsigned integers, which XLA moves untouched.
#include "attention.h"
#include "matmul.h"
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
  (weight.element_type() == ffi::F32 ? matmul<float> : matmul<Bfloat16>)(problem, *team);
  return ffi::Error::Success();
}

using PerRow = ffi::BufferR1<ffi::S32>;

ffi::Error run_attention(ffi::BufferR4<ffi::F32> q, ffi::AnyBuffer pool, ffi::BufferR2<ffi::S32> table,
                         PerRow lengths, PerRow starts, PerRow counts, ffi::ResultBufferR4<ffi::F32> out,
                         ffi::ResultBufferR3<ffi::F32> logsumexp) {
  const auto queries = q.dimensions(), pages = pool.dimensions();
  const Attention problem{q.typed_data(),       pool.untyped_data(),     table.typed_data(),
                          lengths.typed_data(), starts.typed_data(),     counts.typed_data(),
                          out->typed_data(),    logsumexp->typed_data(), queries[0],
                          queries[1],           queries[2],              queries[3],
                          pages[0],             pages[1],                pages[2],
                          table.dimensions()[1]};
  (pool.element_type() == ffi::F32 ? attention<float> : attention<Bfloat16>)(problem, *team);
  return ffi::Error::Success();
}

// XLA would zero a new pool. Left untouched, its memory is committed only as pages are used.
ffi::Error leave_untouched(ffi::RemainingRets) { return ffi::Error::Success(); }

}  // namespace

extern "C" void specjax_start(int threads) { team = new Team(threads); }

XLA_FFI_DEFINE_HANDLER_SYMBOL(specjax_allocate, leave_untouched, ffi::Ffi::Bind().RemainingRets());

XLA_FFI_DEFINE_HANDLER_SYMBOL(specjax_matmul, run_matmul,
                              ffi::Ffi::Bind()
                                  .Arg<ffi::BufferR2<ffi::F32>>()
                                  .Arg<ffi::AnyBuffer>()
                                  .Arg<ffi::BufferR1<ffi::PRED>>()
                                  .Ret<ffi::BufferR2<ffi::F32>>());

XLA_FFI_DEFINE_HANDLER_SYMBOL(specjax_attention, run_attention,
                              ffi::Ffi::Bind()
                                  .Arg<ffi::BufferR4<ffi::F32>>()
                                  .Arg<ffi::AnyBuffer>()
                                  .Arg<ffi::BufferR2<ffi::S32>>()
                                  .Arg<PerRow>()
                                  .Arg<PerRow>()
                                  .Arg<PerRow>()
                                  .Ret<ffi::BufferR4<ffi::F32>>()
                                  .Ret<ffi::BufferR3<ffi::F32>>());

}  // namespace specjax
