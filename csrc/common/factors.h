// Thin factors. Each holds `rank` vectors end to end: as long as the columns of its segment's
// matrix in a left factor, and as its rows in a right one.
#pragma once

#include "common/random.h"
#include "common/segment.h"

namespace gradcomp {

template <class Real>
struct Factors {
  Real *left, *right;

  GRADCOMP_INLINE Factors(const Segment& segment, int64_t rank, void* lefts, void* rights)
      : left(static_cast<Real*>(lefts) + rank * segment.rows_before),
        right(static_cast<Real*>(rights) + rank * segment.columns_before) {}
};

// In float64, Gram-Schmidt needs a second pass only where the first cancelled most of a vector.
GRADCOMP_INLINE bool needs_second_pass(double before, double after) { return after < before / 16; }

// Whether what is left of a vector's length is rounding error.
template <class Real>
GRADCOMP_INLINE bool is_dead(double before, double after) {
  return after <= 8 * (sizeof(Real) == 4 ? FLT_EPSILON : DBL_EPSILON) * before;
}

// An element of the vector that takes a dead one's place.
GRADCOMP_INLINE double redrawn(RandomKey key, int64_t index) {
  return draw(key, static_cast<uint32_t>(index)) * 0x1p-32 - 0.5;
}

}  // namespace gradcomp
