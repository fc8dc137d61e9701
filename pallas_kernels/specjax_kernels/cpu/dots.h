// Integer dot products: each word gains the products of its four bytes of `levels` and of `inputs`.
//
// `add_nibbles` takes levels from 0 to 15. After at most 8 calls, `nibble_total` reads the result.
// `add_bytes` takes int8 levels plus kByteZero, and inputs of at most kMostByteInput.
#pragma once

#include "simd.h"

#if defined(__AVX512BW__)
#define SPECJAX_X86(name, ...) (Ints) _mm512_##name(__VA_ARGS__)
#elif defined(SPECJAX_AVX2) && !defined(__AVX512F__)
#define SPECJAX_X86(name, ...) (Ints) _mm256_##name(__VA_ARGS__)
#endif

namespace specjax {

using Register = long long __attribute__((vector_size(4 * kLanes)));

#if defined(SPECJAX_X86) && (defined(__AVX512VNNI__) || (defined(__AVXVNNI__) && !defined(__AVX512F__)))
constexpr int kByteZero = 128, kMostByteInput = 127;

SPECJAX_INLINE Ints add_bytes(Ints sums, Words levels, Words inputs) {
#if defined(__AVX512VNNI__)
  return SPECJAX_X86(dpbusd_epi32, (Register)sums, (Register)levels, (Register)inputs);
#else
  return SPECJAX_X86(dpbusd_avx_epi32, (Register)sums, (Register)levels, (Register)inputs);
#endif
}
SPECJAX_INLINE Ints add_nibbles(Ints sums, Words levels, Words inputs) { return add_bytes(sums, levels, inputs); }
SPECJAX_INLINE Ints nibble_total(Ints sums) { return sums; }

#elif defined(SPECJAX_X86)
// Without VNNI, a pair of products must fit in 16 bits.
constexpr int kByteZero = 128, kMostByteInput = 63;

// Left to reorder a chain of sums, the compiler would run out of registers.
SPECJAX_INLINE Ints in_order(Ints sums) {
  asm("" : "+v"(sums));
  return sums;
}
SPECJAX_INLINE Ints pairs(Words levels, Words inputs) {
  return SPECJAX_X86(maddubs_epi16, (Register)levels, (Register)inputs);
}
SPECJAX_INLINE Ints add_nibbles(Ints sums, Words levels, Words inputs) {
  return in_order(SPECJAX_X86(add_epi16, (Register)sums, (Register)pairs(levels, inputs)));
}
SPECJAX_INLINE Ints nibble_total(Ints sums) {
  return SPECJAX_X86(madd_epi16, (Register)sums, (Register)(Ints{} + 0x00010001));
}
SPECJAX_INLINE Ints add_bytes(Ints sums, Words levels, Words inputs) {
  return in_order(sums + nibble_total(pairs(levels, inputs)));
}

#else
constexpr int kByteZero = 0, kMostByteInput = 127;

SPECJAX_INLINE Ints add_bytes(Ints sums, Words levels, Words inputs) {
#if defined(__ARM_FEATURE_DOTPROD)
  return (Ints)vdotq_s32((int32x4_t)sums, (int8x16_t)levels, (int8x16_t)inputs);
#else
  SPECJAX_UNROLL for (int shift = 0; shift < 32; shift += 8) {
    sums += ((Ints)(levels << shift) >> 24) * ((Ints)(inputs << shift) >> 24);
  }
  return sums;
#endif
}
SPECJAX_INLINE Ints add_nibbles(Ints sums, Words levels, Words inputs) { return add_bytes(sums, levels, inputs); }
SPECJAX_INLINE Ints nibble_total(Ints sums) { return sums; }
#endif

}  // namespace specjax
