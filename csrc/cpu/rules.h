// The packed rules, a tile at a time. Each has:
//   kBits               the width of a code, or 0 if that varies
//   kOfRows, kOfTiles   what must be known of every row before the first tile, and of each tile
//   write_header(rows)  writes what follows from the first
//   encoder(...)        notes what follows from the second, and gives code_of(values)
//   with_decoder(...)   hands its last argument value_of(codes, position), times a weight
// The functions that they give hold copies of what they need, which can then stay in registers.
#pragma once

#include "common/random.h"
#include "cpu/formats.h"
#include "cpu/measure.h"
#include "cpu/tile.h"

namespace gradcomp::GRADCOMP_ISA {

template <class Real>
struct RuleBase {
  static constexpr int kOfRows = kNothing, kOfTiles = kLargest;

  const Segment& segment;
  Packing packing;
  Packed<Real> packed;

  void write_header(const Sums*) const {}

  Sums merged(const Sums* rows) const {
    Sums total{};
    for (int64_t row = 0; row < segment.rows; ++row) merge(total, rows[row]);
    return total;
  }
};

// A tile's waiting values, which are zero past the segment's end.
template <class Real>
struct Waiting {
  int64_t begin;
  const Tile<Real>& values;
  Sums sums;
};

template <class Real, class V>
GRADCOMP_INLINE Codes<Real> to_codes(V vector) {
  return __builtin_convertvector(vector, Codes<Real>);
}

template <class Real>
GRADCOMP_INLINE Vec<Real> to_reals(Codes<Real> codes) {
  return __builtin_convertvector(codes, Vec<Real>);
}

// Stochastic rounding to evenly spaced levels: under one clipped scale, or one for each tile.
template <class Real, bool Clipped>
struct Levels : RuleBase<Real> {
  static constexpr int kBits = Clipped ? 2 : 0;
  static constexpr int kOfRows = Clipped ? kLargest | kSquares : kNothing;
  static constexpr int kOfTiles = Clipped ? kNothing : kLargest;

  void write_header(const Sums* rows) const {
    if (!Clipped) return;
    const double limit = clipped_largest(this->merged(rows), this->packing.parameter);
    this->packed.set_scale(0, level_scale<Real>(limit));
  }

  GRADCOMP_INLINE auto encoder(const Waiting<Real>& tile, uint64_t call_key) const {
    using Words = Vec<uint32_t, kLanes<Real>>;
    if (!Clipped) this->packed.set_scale(tile.begin / kTile, level_scale<Real>(tile.sums.largest));
    const Real most = top(), scale = scale_at(tile.begin), factor = scale > 0 ? most / scale : 0;
    const RandomKey key = random_key(call_key, this->segment.key);
    const Words lanes = __builtin_convertvector(lane_numbers<Real>(), Words);
    Words counter = counter_at(key, lanes + static_cast<uint32_t>(tile.begin));
    return [=](Vec<Real> value) mutable GRADCOMP_LAMBDA {
      const Words random = scramble(key, counter);
      counter += kLanes<Real> * kCounterStep;
      return round_at_random(to_codes<Real>(fixed_level(value, factor, most)), random);
    };
  }

  template <class Use>
  GRADCOMP_INLINE void with_decoder(int64_t begin, Real weight, Use use) const {
    const Real step = scale_at(begin) / top() * weight;
    use([=](Codes<Real> code, int) GRADCOMP_LAMBDA { return to_reals<Real>(code) * step; });
  }

  Real top() const { return static_cast<Real>((1 << (this->packing.bits - 1)) - 1); }
  Real scale_at(int64_t begin) const { return this->packed.scale(Clipped ? 0 : begin / kTile); }
};

// One quantum where a value passes tau. The codes 1 and -2 have one bit set each, so a list of the
// payload's set bits is one of indices with signs. The header is 0, or NaN after an overflow.
template <class Real>
struct Threshold : RuleBase<Real> {
  static constexpr int kBits = 2;

  void write_header(const Sums*) const { this->packed.set_scale(0, 0); }

  GRADCOMP_INLINE auto encoder(const Waiting<Real>& tile, uint64_t) const {
    if (!is_finite(tile.sums.largest)) this->packed.set_scale(0, __builtin_nanf(""));
    const Real tau = static_cast<Real>(this->packing.parameter);
    return [=](Vec<Real> value) GRADCOMP_LAMBDA {
      const Vec<KeyOf<Real>> zero{};
      return to_codes<Real>(value > tau ? zero + 1 : value < -tau ? zero - 2 : zero);
    };
  }

  template <class Use>
  GRADCOMP_INLINE void with_decoder(int64_t, Real weight, Use use) const {
    const Real step = (static_cast<Real>(this->packing.parameter) + this->packed.scale(0)) * weight;
    use([=](Codes<Real> code, int)
            GRADCOMP_LAMBDA { return to_reals<Real>(larger(code, Codes<Real>{} - 1)) * step; });
  }
};

// A bit that chooses between two levels. Rows that are all zero decode to zero.
template <class Real, Rule Kind>
struct Signs : RuleBase<Real> {
  static constexpr int kBits = 1;
  static constexpr int kOfRows = Kind == Rule::vote          ? kNothing
                                 : Kind == Rule::scaled_sign ? kMagnitudes
                                                             : kBySign;
  static constexpr int kOfTiles = Kind == Rule::vote ? kLargest : kNothing;

  void write_header(const Sums* rows) const {
    const Segment& segment = this->segment;
    if (has_row_means()) {
      for (int64_t row = 0; row < segment.rows; ++row) set_means(row, rows[row], segment.row);
      return;
    }
    std::memset(this->packed.live_rows(), 0, divide_up(segment.rows, 32) * 4);
    if (Kind == Rule::vote) return set_levels(0, 1, -1);
    int64_t live = 0;
    for (int64_t row = 0; row < segment.rows; ++row) {
      const bool any = rows[row].magnitudes + rows[row].positive - rows[row].negative != 0;
      this->packed.live_rows()[row / 8] |= any << row % 8;
      live += any;
    }
    set_means(0, this->merged(rows), live * segment.row);
  }

  // A vote's zeros take the side of the key's low bit, which its caller alternates.
  GRADCOMP_INLINE auto encoder(const Waiting<Real>& tile, uint64_t call_key) const {
    if (Kind == Rule::vote) note_vote(tile);
    const Real bound = bit_cast<Real>(KeyOf<Real>(Kind == Rule::vote && call_key & 1));
    return [=](Vec<Real> value) GRADCOMP_LAMBDA { return to_codes<Real>(value < bound); };
  }

  template <class Use>
  GRADCOMP_INLINE void with_decoder(int64_t begin, Real weight, Use use) const {
    // Each row's stores may run on into the next row's place, which that then overwrites.
    alignas(kVectorBytes) Real positives[kTile + kLanes<Real>], negatives[kTile + kLanes<Real>];
    const int64_t length = this->segment.row, count = this->segment.size - begin;
    int64_t row = begin / length;
    const int mask = are_alike(row, begin + smaller<int64_t>(kTile, count)) ? 0 : -1;
    for (int64_t from = 0, needed = mask ? kTile : 1; from < needed; ++row) {
      const int64_t end = (row + 1) * length - begin,
                    to = end < count ? smaller(end, needed) : needed;
      const Vec<Real> positive = level(row, 0, weight), negative = level(row, 1, weight);
      for (; from < to; from += kLanes<Real>) {
        store(positives + from, positive);
        store(negatives + from, negative);
      }
      from = to;
    }
    use([&, mask](Codes<Real> code, int at) GRADCOMP_LAMBDA {
      const Vec<Real> positive = load(positives + (at & mask));
      const Vec<Real> negative = load(negatives + (at & mask));
      return __builtin_convertvector(code, Vec<KeyOf<Real>>) < 0 ? negative : positive;
    });
  }

  // Whether rows from `first` up to the element `end` have the same levels, as they mostly do.
  GRADCOMP_INLINE bool are_alike(int64_t first, int64_t end) const {
    for (int64_t row = first + 1; row * this->segment.row < end; ++row) {
      if (has_row_means() || this->packed.is_live(row) != this->packed.is_live(first)) return false;
    }
    return true;
  }

  GRADCOMP_INLINE Vec<Real> level(int64_t row, int negative, Real weight) const {
    if (has_row_means()) return Vec<Real>{} + this->packed.scale(2 * row + negative) * weight;
    return Vec<Real>{} + (this->packed.is_live(row) ? this->packed.scale(negative) * weight : 0);
  }

  bool has_row_means() const {
    return Kind == Rule::two_means && this->segment.row >= kLeastRowWithMeans;
  }

  // A vote needs no sums, so its header is filled in as its tiles go by.
  void note_vote(const Waiting<Real>& tile) const {
    if (!is_finite(tile.sums.largest)) set_levels(0, __builtin_nan(""), -__builtin_nan(""));
    if (tile.sums.largest == 0) return;
    const int64_t length = this->segment.row;
    for (int64_t row = tile.begin / length, at = 0; at < kTile; ++row) {
      const int64_t end = smaller<int64_t>(kTile, (row + 1) * length - tile.begin);
      while (at < end && tile.values.at[at] == 0) ++at;
      if (at < end && !this->packed.is_live(row)) {
        __atomic_fetch_or(this->packed.live_rows() + row / 8, 1 << row % 8, __ATOMIC_RELAXED);
      }
      at = end;
    }
  }

  void set_means(int64_t pair, const Sums& sums, int64_t count) const {
    if (Kind == Rule::two_means) {
      set_levels(pair, sums.positive / larger<int64_t>(1, count - sums.negatives),
                 sums.negative / larger<int64_t>(1, sums.negatives));
    } else {
      const double mean = sums.magnitudes / larger<int64_t>(1, count);
      set_levels(pair, mean, -mean);
    }
  }

  void set_levels(int64_t pair, double positive, double negative) const {
    this->packed.set_scale(2 * pair, static_cast<Real>(positive));
    this->packed.set_scale(2 * pair + 1, static_cast<Real>(negative));
  }
};

// 16-bit floats: float16 under a power of two for each tile, or plain bfloat16.
template <class Real, bool Scaled>
struct Halves : RuleBase<Real> {
  static constexpr int kBits = 16, kOfTiles = Scaled ? kLargest | kLeast : kNothing;
  using Floats = Vec<float, kLanes<Real>>;

  GRADCOMP_INLINE auto encoder(const Waiting<Real>& tile, uint64_t) const {
    if (Scaled) {
      this->packed.set_scale(tile.begin / kTile,
                             half_scale<Real>(tile.sums.largest, tile.sums.least));
    }
    const Real scale = scale_at(tile.begin), factor = 1 / (scale < 0 ? -scale : scale);
    return [=](Vec<Real> value) GRADCOMP_LAMBDA {
      const auto floats = resize<Vec<float>>(__builtin_convertvector(value * factor, Floats));
      if (scale < 0) return resize<Codes<Real>>(BFloat16::narrow_words(within_bfloat16(floats)));
      return resize<Codes<Real>>(widen_halves(Float16::narrow(floats)));
    };
  }

  template <class Use>
  GRADCOMP_INLINE void with_decoder(int64_t begin, Real weight, Use use) const {
    const Real scale = scale_at(begin), step = (scale < 0 ? -scale : scale) * weight;
    use([=](Codes<Real> code, int) GRADCOMP_LAMBDA {
      const auto words = resize<Vec<uint32_t>>(code);
      const Vec<float> floats =
          scale < 0 ? bit_cast<Vec<float>>(words << 16) : Float16::widen(narrow_halves(words));
      return __builtin_convertvector(resize<Floats>(floats), Vec<Real>) * step;
    });
  }

  Real scale_at(int64_t begin) const { return Scaled ? this->packed.scale(begin / kTile) : -1; }

  // Keeps the first lanes, or adds zeros. Beside float64, vectors of codes are half as wide.
  template <class To, class From>
  static GRADCOMP_INLINE To resize(From from) {
    To to{};
    std::memcpy(&to, &from, smaller(sizeof to, sizeof from));
    return to;
  }
};

template <class T>
struct TypeOf {
  using Type = T;
};

template <class Real, class Body>
void with_rule(Rule rule, Body body) {
  switch (rule) {
    case Rule::ternary:
      return body(TypeOf<Levels<Real, true>>{});
    case Rule::levels:
      return body(TypeOf<Levels<Real, false>>{});
    case Rule::threshold:
      return body(TypeOf<Threshold<Real>>{});
    case Rule::vote:
      return body(TypeOf<Signs<Real, Rule::vote>>{});
    case Rule::scaled_sign:
      return body(TypeOf<Signs<Real, Rule::scaled_sign>>{});
    case Rule::two_means:
      return body(TypeOf<Signs<Real, Rule::two_means>>{});
    case Rule::float16:
      return body(TypeOf<Halves<Real, true>>{});
    case Rule::bfloat16:
      return body(TypeOf<Halves<Real, false>>{});
  }
}

}  // namespace gradcomp::GRADCOMP_ISA
