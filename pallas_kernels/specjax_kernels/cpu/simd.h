// The few vector operations that differ by instruction set. All else is portable vector arithmetic.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>

#if defined(__AVX2__) && defined(__FMA__)
#define SPECJAX_AVX2 1
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define SPECJAX_INLINE inline __attribute__((always_inline))
#define SPECJAX_UNROLL _Pragma("GCC unroll 16")

namespace specjax {

// kAccumulators leaves enough registers free for a tile's operands.
#if defined(__AVX512F__)
constexpr int kLanes = 16, kAccumulators = 24;
#elif defined(SPECJAX_AVX2)
constexpr int kLanes = 8, kAccumulators = 12;
#elif defined(__aarch64__)
constexpr int kLanes = 4, kAccumulators = 24;
#else
constexpr int kLanes = 4, kAccumulators = 8;
#endif

using Word = uint32_t;  // one float32, two bfloat16, four int8 or eight int4, the earliest in the low bits
using Bfloat16 = uint16_t;
using Floats = float __attribute__((vector_size(4 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));

template <class Vector>
SPECJAX_INLINE Vector load(const void* from) {
  Vector value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class Vector>
SPECJAX_INLINE void store(void* to, Vector value) {
  std::memcpy(to, &value, sizeof value);
}

// The first `lanes` of a vector. The others read as 0.
SPECJAX_INLINE Floats load_some(const float* from, int64_t lanes) {
  Floats value{};
  std::memcpy(&value, from, lanes * sizeof(float));
  return value;
}

SPECJAX_INLINE void store_some(void* to, Floats value, int64_t lanes) {
  std::memcpy(to, &value, lanes * sizeof(float));
}

SPECJAX_INLINE Floats splat(float value) { return value - Floats{}; }

// Spelled out, and built with contraction off, so that every tile shape rounds alike.
SPECJAX_INLINE Floats fma(Floats a, Floats b, Floats c) {
#if defined(__AVX512F__)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(SPECJAX_AVX2)
  return _mm256_fmadd_ps(a, b, c);
#elif defined(__aarch64__)
  return vfmaq_f32(c, a, b);
#else
  return a * b + c;
#endif
}

// Converts a vector's worth of consecutive int8.
SPECJAX_INLINE Floats widen(const int8_t* from) {
#if defined(__AVX512F__)
  return _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(load<__m128i>(from)));
#elif defined(SPECJAX_AVX2)
  return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(load<int64_t>(from))));
#else
  return Floats{float(from[0]), float(from[1]), float(from[2]), float(from[3])};
#endif
}

SPECJAX_INLINE Floats widen(const Bfloat16* from) {
#if defined(__AVX512F__)
  return (Floats)((Words)_mm512_cvtepu16_epi32(load<__m256i>(from)) << 16);
#elif defined(SPECJAX_AVX2)
  return (Floats)((Words)_mm256_cvtepu16_epi32(load<__m128i>(from)) << 16);
#else
  return (Floats)(Words{from[0], from[1], from[2], from[3]} << 16);
#endif
}

// The bits of the nearest bfloat16, in the low half of each word.
SPECJAX_INLINE Words round_to_bfloat16(Floats values) {
  const Words bits = (Words)values;
  return (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

// Rounds values under 2^22 to whole numbers, ties to even.
SPECJAX_INLINE Floats nearest(Floats values) { return values + 12582912.f - 12582912.f; }

// The larger in each lane, or `b` if either is NaN.
SPECJAX_INLINE Floats maximum(Floats a, Floats b) {
#if defined(__AVX512F__)
  return _mm512_max_ps(a, b);
#elif defined(SPECJAX_AVX2)
  return _mm256_max_ps(a, b);
#else
  return a > b ? a : b;
#endif
}

SPECJAX_INLINE Floats minimum(Floats a, Floats b) {
#if defined(__AVX512F__)
  return _mm512_min_ps(a, b);
#elif defined(SPECJAX_AVX2)
  return _mm256_min_ps(a, b);
#else
  return a < b ? a : b;
#endif
}

SPECJAX_INLINE Floats clamp(Floats v, float low, float high) {
  v = maximum(v, splat(low));
  return v < high ? v : splat(high);
}

SPECJAX_INLINE float sum_of_lanes(Floats v) {
#if defined(__AVX512F__)
  return _mm512_reduce_add_ps(v);
#elif defined(SPECJAX_AVX2)
  v += _mm256_permute2f128_ps(v, v, 1);
  v += _mm256_permute_ps(v, 0x4E);
  return (v + _mm256_permute_ps(v, 0xB1))[0];
#else
  return v[0] + v[1] + (v[2] + v[3]);
#endif
}

SPECJAX_INLINE float largest_lane(Floats v) {
#if defined(__AVX512F__)
  return _mm512_reduce_max_ps(v);
#elif defined(SPECJAX_AVX2)
  v = maximum(v, _mm256_permute2f128_ps(v, v, 1));
  v = maximum(v, _mm256_permute_ps(v, 0x4E));
  return maximum(v, _mm256_permute_ps(v, 0xB1))[0];
#else
  return std::max({v[0], v[1], v[2], v[3]});
#endif
}

// 2^x for x <= 127, to about two ulps. Exactly 1 at 0, and exactly 0 from -127 down.
SPECJAX_INLINE Floats exp2(Floats x) {
  x = maximum(splat(-127.f), x);
  const Floats rounder = splat(12582912.f + 127.f);  // 1.5 * 2^23 leaves a biased exponent in the low bits
  const Floats shifted = x + rounder;
  const Floats fraction = x - (shifted - rounder);
  constexpr float kTerms[] = {1.3333558e-3f, 9.6181291e-3f, 5.5504109e-2f, .24022651f, .69314718f, 1.f};
  Floats series = splat(1.5403530e-4f);  // (ln 2)^n / n!
  SPECJAX_UNROLL for (float term : kTerms) series = fma(series, fraction, splat(term));
  return series * (Floats)((Words)shifted << 23);
}

// to[i * stride + j] = rows[j][offset + i], for i < 4 and j < 8.
SPECJAX_INLINE void transpose_8x4(const Word* const* rows, int64_t offset, Word* to, int stride) {
#if defined(SPECJAX_AVX2)
  __m256 in[4];
  SPECJAX_UNROLL for (int j = 0; j < 4; ++j) {
    in[j] = _mm256_set_m128(load<__m128>(rows[j + 4] + offset), load<__m128>(rows[j] + offset));
  }
  const __m256 low01 = _mm256_unpacklo_ps(in[0], in[1]), high01 = _mm256_unpackhi_ps(in[0], in[1]);
  const __m256 low23 = _mm256_unpacklo_ps(in[2], in[3]), high23 = _mm256_unpackhi_ps(in[2], in[3]);
  store(to, _mm256_shuffle_ps(low01, low23, 0x44));
  store(to + stride, _mm256_shuffle_ps(low01, low23, 0xEE));
  store(to + 2 * stride, _mm256_shuffle_ps(high01, high23, 0x44));
  store(to + 3 * stride, _mm256_shuffle_ps(high01, high23, 0xEE));
#else
  SPECJAX_UNROLL for (int i = 0; i < 4; ++i) {
    SPECJAX_UNROLL for (int j = 0; j < 8; ++j) to[i * stride + j] = load<Word>(rows[j] + offset + i);
  }
#endif
}

}  // namespace specjax
