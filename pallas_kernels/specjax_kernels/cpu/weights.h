// A packed matrix, as strips.py lays it out.
#pragma once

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

constexpr int kGroup = 32;  // inputs that share a scale; an int4 matrix's own groups may be several of these

// An element of four bits.
struct Int4;
template <>
constexpr int kPerWord<Int4> = 8;

// A step takes one word of each column from every stream.
template <class Element>
constexpr int kGroupSteps = kGroup / (kStreams * kPerWord<Element>);

struct Weights {
  const Word* words;     // [kStreams][strips][steps][kStrip]
  const void* scales;    // [strips][groups][kStrip]: bfloat16 for int4, and one group of float32 for int8
  const uint8_t* zeros;  // like the scales, or null
  int64_t strips, steps, groups;

  int64_t stream_words() const { return strips * steps * kStrip; }
  const Word* strip(int64_t index) const { return words + index * steps * kStrip; }
};

// Follows an int4 strip's scales and zeros, `kGroup` inputs at a time.
class GroupCursor {
 public:
  GroupCursor(const Weights& w, int64_t strip)
      : scales_(static_cast<const Bfloat16*>(w.scales) + strip * w.groups * kStrip),
        zeros_(w.zeros ? w.zeros + strip * w.groups * kStrip : nullptr),
        sharing_(w.steps / kGroupSteps<Int4> / w.groups),
        left_(sharing_) {}

  SPECJAX_INLINE Floats scale(int v) const { return widen(scales_ + v * kLanes); }
  SPECJAX_INLINE Floats zero(int v) const {
    return zeros_ ? widen(reinterpret_cast<const int8_t*>(zeros_) + v * kLanes) : splat(8.f);
  }
  SPECJAX_INLINE void advance() {
    if (--left_) return;
    left_ = sharing_;
    scales_ += kStrip;
    __builtin_prefetch(scales_ + 8 * kLine);
    if (zeros_) zeros_ += kStrip;
  }

 private:
  const Bfloat16* scales_;
  const uint8_t* zeros_;
  int64_t sharing_, left_;
};

}  // namespace specjax
