// The maximum and sums of a run of values. Sums are in float64, so that they neither overflow nor,
// once rounded to a float32 scale, show the order in which they were added.
#pragma once

#include <type_traits>

#include "common/rounding.h"
#include "cpu/largest.h"

namespace gradcomp::GRADCOMP_ISA {

template <class Real>
GRADCOMP_INLINE Vec<KeyOf<Real>> magnitude_keys(Vec<Real> values) {
  return bit_cast<Vec<KeyOf<Real>>>(values) & kMagnitudeBits<KeyOf<Real>>;
}

template <class Real, bool Squared = false>
class WideSum {
 public:
  GRADCOMP_INLINE void add(Vec<Real> values) {
    for (int part = 0; part < kParts; ++part) {
      const Vec<double> wide = widen_part<Real>(values, part);
      sums_[part] += Squared ? wide * wide : wide;
    }
  }
  GRADCOMP_INLINE double total() const {
    return fold<double>(kParts == 1 ? sums_[0] : sums_[0] + sums_[kParts - 1], Add{});
  }

 private:
  static constexpr int kParts = sizeof(double) / sizeof(Real);
  Vec<double> sums_[kParts] = {};
};

// `read(position, count)` gives a vector whose unused lanes are zero.
template <class Real, int Want, class Read>
GRADCOMP_INLINE Sums measure(int64_t begin, int64_t end, Read read) {
  using Key = KeyOf<Real>;
  using Unsigned = std::make_unsigned_t<Key>;
  Vec<Key> largest{}, negatives{}, non_zeros{};
  Vec<Unsigned> below_least = ~Vec<Unsigned>{};
  WideSum<Real> magnitudes, positive, negative;
  WideSum<Real, true> squares;
  for_vectors<kLanes<Real>>(begin, end, [&](int64_t at, int count) GRADCOMP_LAMBDA {
    const Vec<Real> values = read(at, count), zero{};
    if constexpr (Want & kLargest) largest = larger(largest, magnitude_keys<Real>(values));
    if constexpr (!!(Want & kLeast)) {  // zero wraps round to the top
      below_least = smaller(below_least, bit_cast<Vec<Unsigned>>(magnitude_keys<Real>(values)) - 1);
    }
    if constexpr (!!(Want & kMagnitudes)) {
      magnitudes.add(bit_cast<Vec<Real>>(magnitude_keys<Real>(values)));
    }
    if constexpr (!!(Want & kSquares)) {
      squares.add(values);
      non_zeros = values != 0 ? non_zeros + 1 : non_zeros;
    }
    if constexpr (!!(Want & kBySign)) {
      positive.add(values < 0 ? zero : values);
      negative.add(values < 0 ? values : zero);
      negatives = values < 0 ? negatives + 1 : negatives;
    }
  });
  Sums sums{};
  if constexpr (Want & kLargest) sums.largest = bit_cast<Real>(fold<Key>(largest, Larger{}));
  if constexpr (!!(Want & kLeast)) {
    sums.least = bit_cast<Real>(fold<Unsigned>(below_least, Smaller{}) + 1);
  }
  if constexpr (!!(Want & kMagnitudes)) sums.magnitudes = magnitudes.total();
  if constexpr (!!(Want & kSquares)) {
    sums.squares = squares.total();
    sums.non_zeros = fold<Key>(non_zeros, Add{});
  }
  if constexpr (!!(Want & kBySign)) {
    sums.positive = positive.total();
    sums.negative = negative.total();
    sums.negatives = fold<Key>(negatives, Add{});
  }
  return sums;
}

}  // namespace gradcomp::GRADCOMP_ISA
