// A packed payload: for each segment, a code for each element and then a header of scales.
// docs/payloads.md describes it, and gradcomp/ops/packing.py works out each segment's size.
#pragma once

#include <cstring>

#include "common/arithmetic.h"
#include "common/segment.h"

namespace gradcomp {

enum class Rule { ternary, levels, threshold, vote, scaled_sign, two_means, float16, bfloat16 };

struct Packing {
  Rule rule;
  int bits;          // of a code
  double parameter;  // ternary: the clip, in RMS; threshold: tau
};

// Codes lie in tiles of 32 rows and 16 columns, in the elements' order. Each column is a stream of
// bits, lowest first, cut into 32-bit words, and the columns' words are interleaved. A vector of
// any width then packs with shifts alone. Codes left over after the last tile form one such stream.
constexpr int kTileColumns = 16, kTileRows = 32, kTile = kTileColumns * kTileRows;

GRADCOMP_INLINE int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }

GRADCOMP_INLINE int64_t code_bytes(int64_t elements, int bits) {
  return divide_up(elements * bits, 32) * 4;
}

// Shorter rows share one pair of means, which would otherwise outweigh their signs.
constexpr int64_t kLeastRowWithMeans = 32;

// One segment's part of a payload, which may lie at any address.
template <class Real>
class Packed {
 public:
  GRADCOMP_INLINE Packed(const Bucket& bucket, const Segment& segment, int bits, void* payloads,
                         int64_t peer = 0)
      : codes_(static_cast<uint8_t*>(payloads) + peer * bucket.entries + segment.first),
        header_(codes_ + code_bytes(segment.size, bits)),
        bits_(bits) {}

  GRADCOMP_INLINE Real scale(int64_t number) const {
    Real value;
    memcpy(&value, header_ + number * sizeof(Real), sizeof(Real));
    return value;
  }
  GRADCOMP_INLINE void set_scale(int64_t number, Real value) const {
    memcpy(header_ + number * sizeof(Real), &value, sizeof(Real));
  }

  // After two scales, a bit for each row that is not all zero.
  GRADCOMP_INLINE uint8_t* live_rows() const { return header_ + 2 * sizeof(Real); }
  GRADCOMP_INLINE bool is_live(int64_t row) const { return live_rows()[row / 8] >> row % 8 & 1; }

  GRADCOMP_INLINE uint8_t* tile(int64_t first_element) const {
    return codes_ + first_element / 8 * bits_;
  }

 private:
  uint8_t *codes_, *header_;
  int bits_;
};

}  // namespace gradcomp
