// The packed rules, a tile at a time. Each has:
//   encoder(tile, key)  gives code_of(values)
//   with_decoder(...)   hands its last argument value_of(codes, position), times a weight
// The functions that they give hold copies of what they need, which can then stay in registers.
#pragma once

#include "common/packed_header.h"
#include "common/random.h"
#include "cpu/formats.h"
#include "cpu/tile.h"

namespace gradcomp::GRADCOMP_ISA {

// A tile's waiting values, which are zero past the segment's end.
template <class Real>
struct Waiting {
  int64_t begin;
  const Tile<Real>& values;
  Sums sums;
  Real scale;
};

template <class Real, class V>
GRADCOMP_INLINE Codes<Real> to_codes(V vector) {
  return __builtin_convertvector(vector, Codes<Real>);
}

template <class Real>
GRADCOMP_INLINE Vec<Real> to_reals(Codes<Real> codes) {
  return __builtin_convertvector(codes, Vec<Real>);
}

// Rounding to evenly spaced levels.
template <class Real, Rule Kind>
struct Levels : Header<Real, Kind> {
  GRADCOMP_INLINE auto encoder(const Waiting<Real>& tile, uint64_t call_key) const {
    using Words = Vec<uint32_t, kLanes<Real>>;
    const Real most = this->top(), factor = this->factor(tile.scale);
    const RandomKey key = random_key(call_key, this->segment.key);
    const Words lanes = __builtin_convertvector(lane_numbers<Real>(), Words);
    Words counter = counter_at(key, lanes + static_cast<uint32_t>(tile.begin));
    const bool to_nearest = this->rounds_to_nearest();
    return [=](Vec<Real> value) mutable GRADCOMP_LAMBDA {
      const Words random = to_nearest ? Words{} + kMiddleDraw : scramble(key, counter);
      counter += kLanes<Real> * kCounterStep;
      return round_at_random(to_codes<Real>(fixed_level(value, factor, most)), random);
    };
  }

  template <class Use>
  GRADCOMP_INLINE void with_decoder(int64_t begin, Real weight, Use use) const {
    const Real step = this->step(this->scale_at(begin), weight);
    use([=](Codes<Real> code, int) GRADCOMP_LAMBDA { return to_reals<Real>(code) * step; });
  }
};

template <class Real>
struct Threshold : Header<Real, Rule::threshold> {
  GRADCOMP_INLINE auto encoder(const Waiting<Real>&, uint64_t) const {
    const Real tau = static_cast<Real>(this->packing.parameter);
    return [=](Vec<Real> value) GRADCOMP_LAMBDA {
      return to_codes<Real>(threshold_code<Vec<KeyOf<Real>>>(value, tau));
    };
  }

  template <class Use>
  GRADCOMP_INLINE void with_decoder(int64_t, Real weight, Use use) const {
    const Real step = this->step(this->scale_at(0), weight);
    use([=](Codes<Real> code, int) GRADCOMP_LAMBDA { return to_reals<Real>(quanta(code)) * step; });
  }
};

template <class Real>
struct Tree : Header<Real, Rule::tree> {
  GRADCOMP_INLINE auto encoder(const Waiting<Real>& tile, uint64_t) const {
    const Real factor = this->factor(tile.scale);
    return [=](Vec<Real> value)
               GRADCOMP_LAMBDA { return to_codes<Real>(signed_tree_code<Real>(value * factor)); };
  }

  template <class Use>
  GRADCOMP_INLINE void with_decoder(int64_t, Real weight, Use use) const {
    const Real step = this->step(this->scale_at(0), weight);
    use([=](Codes<Real> code, int)
            GRADCOMP_LAMBDA { return signed_tree_value<Real>(to_reals<Real>(code)) * step; });
  }
};

// A bit that chooses between two levels, which a Gaussian code's other bits then multiply.
template <class Real, Rule Kind>
struct Signs : Header<Real, Kind> {
  GRADCOMP_INLINE auto encoder(const Waiting<Real>& tile, uint64_t call_key) const {
    if (Kind == Rule::vote && tile.sums.largest != 0) mark_live_rows(tile);
    const Real bound = this->sign_bound(call_key);
    const Real deviation = tile.scale;
    const Gaussian<Real> gaussian{this->bits()};
    return [=](Vec<Real> value) GRADCOMP_LAMBDA {
      if (Kind != Rule::gaussian) return to_codes<Real>(value < bound);
      return to_codes<Real>(gaussian.code(value, deviation));
    };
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
      const Vec<Real> positive = Vec<Real>{} + this->level(row, 0, weight);
      const Vec<Real> negative = Vec<Real>{} + this->level(row, 1, weight);
      for (; from < to; from += kLanes<Real>) {
        store(positives + from, positive);
        store(negatives + from, negative);
      }
      from = to;
    }
    const Gaussian<Real> gaussian{this->bits()};
    use([&, mask, gaussian](Codes<Real> code, int at) GRADCOMP_LAMBDA {
      const Vec<Real> positive = load(positives + (at & mask));
      const Vec<Real> negative = load(negatives + (at & mask));
      const auto wide = __builtin_convertvector(code, Vec<KeyOf<Real>>);
      const Vec<Real> level = wide < 0 ? negative : positive;
      return Kind == Rule::gaussian ? level * gaussian.template magnitude<Vec<Real>>(wide) : level;
    });
  }

  // Whether rows from `first` up to the element `end` have the same levels, as they mostly do.
  GRADCOMP_INLINE bool are_alike(int64_t first, int64_t end) const {
    for (int64_t row = first + 1; row * this->segment.row < end; ++row) {
      if (this->has_row_means() || this->packed.is_live(row) != this->packed.is_live(first)) {
        return false;
      }
    }
    return true;
  }

  // A vote needs no sums, so its rows are marked as its tiles go by.
  void mark_live_rows(const Waiting<Real>& tile) const {
    const int64_t length = this->segment.row;
    for (int64_t row = tile.begin / length, at = 0; at < kTile; ++row) {
      const int64_t end = smaller<int64_t>(kTile, (row + 1) * length - tile.begin);
      while (at < end && tile.values.at[at] == 0) ++at;
      if (at < end && !this->packed.is_live(row)) {
        __atomic_fetch_or(this->packed.live_rows() + row / 32, 1u << row % 32, __ATOMIC_RELAXED);
      }
      at = end;
    }
  }
};

// 16-bit floats: float16 under a power of two for each tile, or plain bfloat16.
template <class Real, Rule Kind>
struct Halves : Header<Real, Kind> {
  using Floats = Vec<float, kLanes<Real>>;

  GRADCOMP_INLINE auto encoder(const Waiting<Real>& tile, uint64_t) const {
    const Real scale = tile.scale, factor = this->factor(scale);
    return [=](Vec<Real> value) GRADCOMP_LAMBDA {
      const auto floats = resize<Vec<float>>(__builtin_convertvector(value * factor, Floats));
      if (scale < 0)
        return resize<Codes<Real>>(to_bfloat16<Vec<uint32_t>>(within_bfloat16(floats)));
      return resize<Codes<Real>>(widen_halves(Float16::narrow(floats)));
    };
  }

  template <class Use>
  GRADCOMP_INLINE void with_decoder(int64_t begin, Real weight, Use use) const {
    const Real scale = this->scale_at(begin), step = this->step(scale, weight);
    use([=](Codes<Real> code, int) GRADCOMP_LAMBDA {
      const auto words = resize<Vec<uint32_t>>(code);
      const Vec<float> floats =
          scale < 0 ? bit_cast<Vec<float>>(words << 16) : Float16::widen(narrow_halves(words));
      return __builtin_convertvector(resize<Floats>(floats), Vec<Real>) * step;
    });
  }

  // Keeps the first lanes, or adds zeros. Beside float64, vectors of codes are half as wide.
  template <class To, class From>
  static GRADCOMP_INLINE To resize(From from) {
    To to{};
    std::memcpy(&to, &from, smaller(sizeof to, sizeof from));
    return to;
  }
};

template <class Real, Rule Kind, class Base = Header<Real, Kind>>
using CoderFor = std::conditional_t<
    Base::kLevels, Levels<Real, Kind>,
    std::conditional_t<
        Base::kSigns, Signs<Real, Kind>,
        std::conditional_t<Base::kHalves, Halves<Real, Kind>,
                           std::conditional_t<Kind == Rule::tree, Tree<Real>, Threshold<Real>>>>>;

}  // namespace gradcomp::GRADCOMP_ISA
