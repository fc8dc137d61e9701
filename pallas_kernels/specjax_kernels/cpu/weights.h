// A packed matrix, as strips.py lays it out.
#pragma once

#include <type_traits>

#include "tile.h"

namespace specjax {

// Weights come in strips two vectors wide or more: with one, a tile would wait on its own multiply-adds.
constexpr int kStripPanels = kVectorsPerPanel == 1 ? 2 : 1, kStrip = kStripPanels * kPanel;  // columns
constexpr int kStripVectors = kStrip / kLanes;

// A strip is read as several streams, each prefetched some bytes ahead. Zen 5 reads one a quarter faster than
// four, and Zen 3 the other way round. Only AMD has SSE4a.
#if defined(__AVX512F__) && defined(__SSE4A__)
constexpr int kStreams = 1, kStreamAhead = 3072;
#else
constexpr int kStreams = 4, kStreamAhead = 512;
#endif

constexpr int kGroup = 32;  // inputs that share a scale; a matrix's own groups may be several of these

// An element of four bits.
struct Int4;
template <>
constexpr int kPerWord<Int4> = 8;

// A float of eight bits, E4M3.
struct Fp8;
template <>
constexpr int kPerWord<Fp8> = 4;

// One level of each word, before its scale. An int4 level comes less 8, the usual zero.
template <class Element>
SPECJAX_INLINE Floats level(Words words, int part) {
  if constexpr (std::is_same_v<Element, Int4>) {
#if defined(__AVX512F__)
    constexpr Floats kLevels{-8, -7, -6, -5, -4, -3, -2, -1, 0, 1, 2, 3, 4, 5, 6, 7};
    return _mm512_permutexvar_ps((__m512i)(words >> 4 * part), kLevels);
#else
    return __builtin_convertvector((Ints)((words ^ 0x88888888u) << (28 - 4 * part)) >> 28, Floats);
#endif
  } else {
    // Subnormal floats are slow or flushed, so the exponent is rebiased as an integer. Where it was 0, the
    // second term takes off the leading one.
    const Words top = words << (24 - 8 * part);
    const Floats normal = (Floats)((top >> 4 & 0x07F00000u) + (120u << 23));
    const Floats size = minimum(normal, fma(normal, splat(2.f), splat(-0x1p-6f)));
    return (Floats)((Words)size | (top & 0x80000000u));
  }
}

// A step takes one word of each column from every stream.
template <class Element>
constexpr int kGroupSteps = kGroup / (kStreams * kPerWord<Element>);

struct Weights {
  const Word* words;     // [kStreams][strips][steps][kStrip]
  const void* scales;    // [strips][groups][kStrip]; int8 has one group
  const uint8_t* zeros;  // like the scales, or null
  int64_t strips, steps, groups;
  bool has_float_scales;  // rather than bfloat16

  int64_t stream_words() const { return strips * steps * kStrip; }
  const Word* strip(int64_t index) const { return words + index * steps * kStrip; }
};

// Follows a strip's scales and zeros, `kGroup` inputs at a time.
template <class Element>
class GroupCursor {
 public:
  GroupCursor(const Weights& w, int64_t strip)
      : stride_(kStrip << w.has_float_scales),
        scales_(static_cast<const Bfloat16*>(w.scales) + strip * w.groups * stride_),
        zeros_(w.zeros ? w.zeros + strip * w.groups * kStrip : nullptr),
        sharing_(w.steps / kGroupSteps<Element> / w.groups),
        left_(sharing_) {}

  SPECJAX_INLINE Floats scale(int v) const {
    return stride_ == kStrip ? widen(scales_ + v * kLanes) : load<Floats>(scales_ + 2 * v * kLanes);
  }
  SPECJAX_INLINE Floats zero(int v) const {
    return zeros_ ? widen(reinterpret_cast<const int8_t*>(zeros_) + v * kLanes) : splat(8.f);
  }
  SPECJAX_INLINE void advance() {
    if (--left_) return;
    left_ = sharing_;
    scales_ += stride_;
    __builtin_prefetch(scales_ + 8 * kLine);
    __builtin_prefetch(scales_ + 8 * kLine + stride_ / 2);
    if (zeros_) zeros_ += kStrip;
  }

 private:
  const int stride_;  // of a group's scales, in halves of a word
  const Bfloat16* scales_;
  const uint8_t* zeros_;
  int64_t sharing_, left_;
};

}  // namespace specjax
