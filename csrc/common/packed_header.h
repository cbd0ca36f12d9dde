// What each packed rule must know of its values, and the scales that follow from that.
#pragma once

#include <type_traits>

#include "common/codebooks.h"
#include "common/packed_payload.h"
#include "common/rounding.h"

namespace gradcomp {

template <class Real, Rule Kind>
struct Header {
  static constexpr bool kLevels = Kind == Rule::ternary || Kind == Rule::levels;
  static constexpr bool kHalves = Kind == Rule::float16 || Kind == Rule::bfloat16;
  static constexpr bool kSigns =
      !kLevels && !kHalves && Kind != Rule::threshold && Kind != Rule::tree;
  static constexpr bool kScalesTiles = Kind == Rule::levels || Kind == Rule::float16;
  // The width of a code, or 0 if that varies.
  static constexpr int kBits = Kind == Rule::levels || Kind == Rule::gaussian ? 0
                               : kSigns                                       ? 1
                               : kHalves                                      ? 16
                               : Kind == Rule::tree                           ? 8
                                                                              : 2;
  // What must be known of every row before the first tile, and of each tile.
  static constexpr int kOfRows = Kind == Rule::ternary       ? kLargest | kSquares
                                 : Kind == Rule::scaled_sign ? kMagnitudes
                                 : Kind == Rule::two_means   ? kBySign
                                 : Kind == Rule::gaussian    ? kSquares
                                 : Kind == Rule::tree        ? kLargest
                                                             : kNothing;
  static constexpr int kOfTiles = Kind == Rule::float16 ? kLargest | kLeast
                                  : kOfRows == kNothing && Kind != Rule::bfloat16 ? kLargest
                                                                                  : kNothing;

  const Segment& segment;
  Packing packing;
  Packed<Real> packed;

  GRADCOMP_INLINE int bits() const { return kBits ? kBits : packing.bits; }
  GRADCOMP_INLINE Real top() const {
    return static_cast<Real>(Kind == Rule::tree ? 1 : (1 << (bits() - 1)) - 1);
  }

  // Levels are rounded at random, unless a residual keeps the error, which could then grow.
  GRADCOMP_INLINE bool rounds_to_nearest() const { return segment.new_residual != nullptr; }

  GRADCOMP_INLINE bool has_row_means() const {
    return Kind == Rule::two_means && segment.row >= kLeastRowWithMeans;
  }
  GRADCOMP_INLINE int64_t live_words() const {
    return kSigns && !has_row_means() ? divide_up(segment.rows, 32) : 0;
  }

  // Takes a row's means, and says whether its bit among the live rows is to be set. With no
  // residual to correct it, a Gaussian level would move a row for ever after its last gradient. So
  // a row is not live there if its RMS is under 1/32 of the tensor's.
  GRADCOMP_INLINE bool note_row(int64_t row, const Sums& sums, double all_squares) const {
    if (Kind == Rule::gaussian && sums.squares * 1024 * segment.rows < all_squares) return false;
    if (has_row_means()) set_means(row, sums, segment.row);
    return live_words() && sums.magnitudes + sums.squares + sums.positive - sums.negative != 0;
  }

  // Comes after the rows and before the tiles.
  GRADCOMP_INLINE void note_total(const Sums& sums, int64_t live_rows) const {
    if (Kind == Rule::ternary || Kind == Rule::tree) {
      const double largest = clipped_largest(sums, packing.parameter) * packing.stretch;
      packed.set_scale(0, level_scale<Real>(largest));
    } else if (Kind == Rule::threshold) {
      packed.set_scale(0, 0);
    } else if (Kind == Rule::vote) {
      set_levels(0, 1, -1);
    } else if (live_words()) {
      set_means(0, sums, live_rows * segment.row);
    }
  }

  // The scale under which a tile with these sums is encoded.
  GRADCOMP_INLINE Real scale_for(const Sums& sums) const {
    if (Kind == Rule::levels) return level_scale<Real>(sums.largest);
    if (Kind == Rule::float16) return half_scale<Real>(sums.largest, sums.least);
    return Kind == Rule::threshold ? 0 : scale_at(0);
  }

  // Where no scale would show an overflow, the header is made NaN.
  GRADCOMP_INLINE void note_tile(int64_t begin, const Sums& sums, Real scale) const {
    if (kScalesTiles) packed.set_scale(begin / kTile, scale);
    if (is_finite(sums.largest)) return;
    if (Kind == Rule::threshold) packed.set_scale(0, __builtin_nanf(""));
    if (Kind == Rule::vote) set_levels(0, __builtin_nan(""), -__builtin_nan(""));
  }

  // For 16-bit floats, a negative scale means bfloat16. Plain signs have levels instead.
  GRADCOMP_INLINE Real scale_at(int64_t begin) const {
    if (kBits == 1 || Kind == Rule::bfloat16) return -1;
    return packed.scale(kScalesTiles ? begin / kTile : 0);
  }

  // What multiplies a value before it is rounded.
  GRADCOMP_INLINE Real factor(Real scale) const {
    if (kHalves) return 1 / (scale < 0 ? -scale : scale);
    return scale > 0 ? top() / scale : 0;
  }

  // What multiplies a code as it is decoded.
  GRADCOMP_INLINE Real step(Real scale, Real weight) const {
    if (kHalves) return (scale < 0 ? -scale : scale) * weight;
    return (Kind != Rule::threshold ? scale / top()
                                    : static_cast<Real>(packing.parameter) + scale) *
           weight;
  }

  // What a sign stands for. Rows that are all zero decode to zero.
  GRADCOMP_INLINE Real level(int64_t row, int negative, Real weight) const {
    if (has_row_means()) return packed.scale(2 * row + negative) * weight;
    return packed.is_live(row) ? packed.scale(negative) * weight : 0;
  }

  // A sign is negative below this. A vote's zeros take the side of the key's low bit.
  static GRADCOMP_INLINE Real sign_bound(uint64_t call_key) {
    return bit_cast<Real>(KeyOf<Real>(Kind == Rule::vote && call_key & 1));
  }

  GRADCOMP_INLINE void set_means(int64_t pair, const Sums& sums, int64_t count) const {
    if (Kind == Rule::two_means) {
      set_levels(pair, sums.positive / larger<int64_t>(1, count - sums.negatives),
                 sums.negative / larger<int64_t>(1, sums.negatives));
    } else {
      const double mean = Kind == Rule::gaussian ? sqrt(sums.squares / larger<int64_t>(1, count))
                                                 : sums.magnitudes / larger<int64_t>(1, count);
      set_levels(pair, mean, -mean);
    }
  }

  GRADCOMP_INLINE void set_levels(int64_t pair, double positive, double negative) const {
    packed.set_scale(2 * pair, static_cast<Real>(positive));
    packed.set_scale(2 * pair + 1, static_cast<Real>(negative));
  }
};

// Calls body(constant), whose `value` is `rule`.
template <class Body>
void with_rule(Rule rule, Body body) {
  switch (rule) {
    case Rule::ternary:
      return body(std::integral_constant<Rule, Rule::ternary>{});
    case Rule::levels:
      return body(std::integral_constant<Rule, Rule::levels>{});
    case Rule::threshold:
      return body(std::integral_constant<Rule, Rule::threshold>{});
    case Rule::vote:
      return body(std::integral_constant<Rule, Rule::vote>{});
    case Rule::scaled_sign:
      return body(std::integral_constant<Rule, Rule::scaled_sign>{});
    case Rule::two_means:
      return body(std::integral_constant<Rule, Rule::two_means>{});
    case Rule::gaussian:
      return body(std::integral_constant<Rule, Rule::gaussian>{});
    case Rule::tree:
      return body(std::integral_constant<Rule, Rule::tree>{});
    case Rule::float16:
      return body(std::integral_constant<Rule, Rule::float16>{});
    case Rule::bfloat16:
      return body(std::integral_constant<Rule, Rule::bfloat16>{});
  }
}

}  // namespace gradcomp
