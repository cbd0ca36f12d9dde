// The maximum and sums of the values that a run of lanes holds. Sums are in float64, so that once
// rounded to a float32 scale they do not show the order in which they were added.
#pragma once

#include "common/rounding.h"
#include "cuda/patch.h"

namespace gradcomp::cuda {

template <class Real, int Want>
class Measure {
 public:
  GRADCOMP_DEVICE void add(const Patch<Real>& values) {
    for_patch([&](int i) {
      const Real value = values.at[i];
      const double wide = value;
      largest_ = larger(largest_, key_of(value));
      below_least_ = smaller<Key<Real>>(below_least_, key_of(value) - 1);  // zero wraps to the top
      magnitudes_ += fabs(wide);
      squares_ = fma(wide, wide, squares_);
      non_zeros_ += value != 0;
      if (value < 0) {
        negative_ += wide;
        ++negatives_;
      } else {
        positive_ += wide;
      }
    });
  }

  // The compiler drops all work on what is not wanted here.
  GRADCOMP_DEVICE Sums across(int lanes) const {
    Sums sums{};
    if (Want & kLargest) sums.largest = bit_cast<Real>(across_lanes(largest_, lanes, Larger{}));
    if (Want & kLeast)
      sums.least = bit_cast<Real>(across_lanes(below_least_, lanes, Smaller{}) + 1);
    if (Want & kMagnitudes) sums.magnitudes = across_lanes(magnitudes_, lanes, Add{});
    if (Want & kSquares) {
      sums.squares = across_lanes(squares_, lanes, Add{});
      sums.non_zeros = across_lanes(non_zeros_, lanes, Add{});
    }
    if (Want & kBySign) {
      sums.positive = across_lanes(positive_, lanes, Add{});
      sums.negative = across_lanes(negative_, lanes, Add{});
      sums.negatives = across_lanes(negatives_, lanes, Add{});
    }
    return sums;
  }

 private:
  Key<Real> largest_ = 0, below_least_ = ~Key<Real>{};
  double magnitudes_ = 0, squares_ = 0, positive_ = 0, negative_ = 0;
  int non_zeros_ = 0, negatives_ = 0;
};

}  // namespace gradcomp::cuda
