// How the packed rules choose scales and round to them, for scalars and vectors alike.
#pragma once

#include <cmath>

#include "common/arithmetic.h"

namespace gradcomp {

// Scales stay above this, so that they can be inverted.
template <class Real>
constexpr Real kLeastScale = sizeof(Real) == 4 ? 0x1p-110 : 0x1p-1000;

enum Wanted { kNothing = 0, kLargest = 1, kMagnitudes = 2, kSquares = 4, kBySign = 8, kLeast = 16 };

// What is known of a run of values. Only what is wanted is filled in.
struct Sums {
  double largest;  // magnitude; NaN if any value is
  double least;    // magnitude above zero, where there is one
  double magnitudes, squares;
  double positive, negative;  // zero and NaN count as positive
  int64_t negatives, non_zeros;
};

GRADCOMP_INLINE bool is_finite(double value) { return value - value == 0; }

GRADCOMP_INLINE void merge(Sums& total, const Sums& part) {
  if (part.largest > total.largest || part.largest != part.largest) total.largest = part.largest;
  total.magnitudes += part.magnitudes;
  total.squares += part.squares;
  total.positive += part.positive;
  total.negative += part.negative;
  total.negatives += part.negatives;
  total.non_zeros += part.non_zeros;
}

// The magnitude that the top level stands for. NaN tells every rank of an overflow.
template <class Real>
GRADCOMP_INLINE Real level_scale(double largest) {
  if (!is_finite(largest)) return __builtin_nanf("");
  return largest > 0 && largest < kLeastScale<Real> ? kLeastScale<Real>
                                                    : static_cast<Real>(largest);
}

// The RMS leaves zeros out, or an embedding's few rows in use would be clipped to almost nothing.
GRADCOMP_INLINE double clipped_largest(const Sums& sums, double clip) {
  const double limit = sums.non_zeros ? clip * sqrt(sums.squares / sums.non_zeros) : 0;
  return limit > 0 && limit < sums.largest ? limit : sums.largest;
}

// Stochastic rounding works in fixed point: a level with this many bits of fraction, plus as many
// random bits, rounded down.
constexpr int kFractionBits = 23;
constexpr uint32_t kMiddleDraw = 1u << 31;  // which rounds to the nearest

// value * factor, held within `top` either way, in fixed point. The caller makes it an integer.
template <class Value, class Real>
GRADCOMP_INLINE Value fixed_level(Value value, Real factor, Real top) {
  Value level = value * factor;
  level = level < top ? level : top;
  level = level > -top ? level : -top;
  return level * Real{1 << kFractionBits};
}

template <class Ints, class Words>
GRADCOMP_INLINE Ints round_at_random(Ints fixed, Words random) {
  return (fixed + Ints(random >> (32 - kFractionBits))) >> kFractionBits;
}

// One quantum where a value passes tau. The codes 1 and -2 have one bit set each, so a list of a
// payload's set bits is one of indices with signs.
template <class Ints, class Value, class Real>
GRADCOMP_INLINE Ints threshold_code(Value value, Real tau) {
  return value > tau ? Ints{} + 1 : value < -tau ? Ints{} - 2 : Ints{};
}

template <class Ints>
GRADCOMP_INLINE Ints quanta(Ints threshold_code) {
  return larger(threshold_code, Ints{} - 1);
}

// The side that a sum of votes is on. A tie stays zero, and NaN stays.
template <class Value, class Real>
GRADCOMP_INLINE Value majority(Value votes, Real verdict) {
  return votes > 0 ? verdict : votes < 0 ? -verdict : votes;
}

// The power of two that brings a tile's largest magnitude to [2^14, 2^15). It is negative if the
// least non-zero magnitude would then keep under 8 bits in float16: such a tile goes as bfloat16.
template <class Real>
GRADCOMP_INLINE Real half_scale(double largest, double least) {
  if (!is_finite(largest)) return __builtin_nanf("");
  if (largest == 0) return 1;
  const uint64_t exponent = bit_cast<uint64_t>(largest) & uint64_t{0x7ff} << 52;
  double scale = bit_cast<double>(exponent) * 0x1p-14;
  if (scale < kLeastScale<Real>) scale = kLeastScale<Real>;
  if (least >= scale * 0x1p-17) return static_cast<Real>(scale);
  return sizeof(Real) == 4 ? -1 : static_cast<Real>(-scale);
}

// Keeps a finite float32 from rounding to an infinite bfloat16.
template <class Floats>
GRADCOMP_INLINE Floats within_bfloat16(Floats value) {
  constexpr float kMost = 0x1.fep127f;
  const Floats limited = value > kMost ? kMost : value < -kMost ? -kMost : value;
  return value - value == 0 ? limited : value;
}

}  // namespace gradcomp
