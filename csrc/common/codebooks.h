// The levels that are not evenly spaced, for scalars and vectors alike. Neither needs a table,
// which vector units are slow to look things up in.
#pragma once

#include "common/arithmetic.h"

namespace gradcomp {

// Dettmers's tree. Decade d, from 10^(d - 7) to 10^(d - 6), is cut into 2^d equal cells, whose
// middles have the codes from 2^d on. So code and value are linear in each other within a decade.
template <int D>
struct Decade {
  static constexpr int kCells = 1 << D;
  static constexpr double kTop = Decade<D + 1>::kTop / 10, kCell = 0.9 * kTop / kCells;
  static constexpr double kBelow = D ? kTop / 10 - kCell / 10 : 0;  // the last value before it
  static constexpr double kEdge = (kBelow + kTop / 10 + kCell / 2) / 2;
};

template <>
struct Decade<7> {
  static constexpr double kTop = 10;
};

// The code of the value nearest to a magnitude from 0 to 1, once the caller has rounded it down.
template <class Real, int D = 6, class Value>
GRADCOMP_INLINE Value tree_code(Value magnitude) {
  using Of = Decade<D>;
  Value below{};
  if constexpr (D > 0) below = tree_code<Real, D - 1>(magnitude);
  const Value code = magnitude * Real(1 / Of::kCell) + Real(Of::kCells * 8.0 / 9);
  return magnitude >= Real(Of::kEdge) ? smaller(code, Value{} + Real(2 * Of::kCells - 1)) : below;
}

// Later decades are steeper, so a code's own line is the highest.
template <class Real, int D = 6, class Value>
GRADCOMP_INLINE Value tree_value(Value code) {
  using Of = Decade<D>;
  Value below{};
  if constexpr (D > 0) below = tree_value<Real, D - 1>(code);
  return larger(below, code * Real(Of::kCell) + Real(Of::kCell / 2 - 0.8 * Of::kTop));
}

template <class Real, class Value>
GRADCOMP_INLINE Value signed_tree_code(Value value) {
  const Value code = tree_code<Real>(larger(value, -value));
  return value < 0 ? -code : code;
}

template <class Real, class Value>
GRADCOMP_INLINE Value signed_tree_value(Value code) {
  const Value value = tree_value<Real>(larger(code, -code));
  return code < 0 ? -value : value;
}

// Lloyd and Max's levels for a unit Gaussian. A code is a sign above a Gray code of the magnitude,
// so that a move to the next level changes one bit.
template <class Real>
struct Gaussian {
  int bits;

  GRADCOMP_INLINE Real pick(double one_bit, double two_bits, double three_bits) const {
    return static_cast<Real>(bits == 1 ? one_bit : bits == 2 ? two_bits : three_bits);
  }

  // The caller makes it an integer.
  template <class Value>
  GRADCOMP_INLINE Value code(Value value, Real deviation) const {
    constexpr double kNever = __builtin_huge_val();
    const Value magnitude = larger(value, -value), zero{};
    Value gray = magnitude > deviation * pick(kNever, 0.9816, 0.50055) ? zero + 1 : zero;
    if (bits == 3) {
      gray = magnitude > deviation * Real(1.04995) ? zero + 3 : gray;
      gray = magnitude > deviation * Real(1.7479) ? zero + 2 : gray;
    }
    return value < 0 ? gray - pick(1, 2, 4) : gray;
  }

  template <class Value, class Ints>
  GRADCOMP_INLINE Value magnitude(Ints code) const {
    const Value zero{};
    const Value inner =
        (code & 1) != 0 ? zero + pick(0.7979, 1.5104, 0.756) : zero + pick(0.7979, 0.4528, 0.2451);
    if (bits < 3) return inner;
    const Value outer = (code & 1) != 0 ? zero + Real(1.3439) : zero + Real(2.1519);
    return (code & 2) != 0 ? outer : inner;
  }
};

}  // namespace gradcomp
