// A packed payload: for each segment, a code for each element and then a header of scales.
// docs/payloads.md describes it, and gradcomp/ops/packing.py works out each segment's size.
#pragma once

#include "common/arithmetic.h"
#include "common/segment.h"

namespace gradcomp {

enum class Rule {
  ternary,
  levels,
  threshold,
  vote,
  scaled_sign,
  two_means,
  gaussian,
  tree,
  float16,
  bfloat16
};

struct Packing {
  Rule rule;
  int bits;          // of a code
  double parameter;  // ternary: the clip, in RMS; threshold: tau
  double stretch;    // ternary: what multiplies the scale
};

// Codes lie in tiles of 32 rows and 16 columns, in the elements' order. Each column is a stream of
// bits, lowest first, cut into 32-bit words, and the columns' words are interleaved. A vector of
// any width then packs with shifts alone. Codes left over after the last tile form one such stream.
constexpr int kTileColumns = 16, kTileRows = 32, kTile = kTileColumns * kTileRows;

GRADCOMP_INLINE int64_t code_words(int64_t elements, int bits) {
  return (elements * bits + 31) >> 5;
}

// Shorter rows share one pair of means, which would otherwise outweigh their signs.
constexpr int64_t kLeastRowWithMeans = 32;

// One segment's part of a payload, which starts on a word.
template <class Real>
class Packed {
 public:
  GRADCOMP_INLINE Packed(const Bucket& bucket, const Segment& segment, int bits, void* payloads,
                         int64_t peer = 0)
      : codes_(static_cast<uint32_t*>(payloads) + ((peer * bucket.entries + segment.first) >> 2)),
        header_(codes_ + code_words(segment.size, bits)),
        bits_(bits) {}

  GRADCOMP_INLINE uint32_t* tile(int64_t first_element) const {
    return codes_ + (first_element >> 5) * bits_;
  }

  GRADCOMP_INLINE uint32_t* after_scales(int64_t count) const {
    return header_ + count * (sizeof(Real) / 4);
  }
  GRADCOMP_INLINE Real scale(int64_t number) const {
    return bit_cast<Real>(*reinterpret_cast<const Words*>(after_scales(number)));
  }
  GRADCOMP_INLINE void set_scale(int64_t number, Real value) const {
    *reinterpret_cast<Words*>(after_scales(number)) = bit_cast<Words>(value);
  }

  // After two scales, a bit for each row that is not all zero.
  GRADCOMP_INLINE uint32_t* live_rows() const { return after_scales(2); }
  GRADCOMP_INLINE bool is_live(int64_t row) const {
    return live_rows()[row >> 5] >> (row & 31) & 1;
  }

 private:
  struct Words {  // a float64 need not lie on a multiple of its size
    uint32_t at[sizeof(Real) / 4];
  };

  uint32_t *codes_, *header_;
  int bits_;
};

}  // namespace gradcomp
