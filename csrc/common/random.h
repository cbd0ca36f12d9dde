// Counter-based random numbers. A draw depends on a key and an element's index alone, never on a
// thread or a vector width. It is for rounding and sampling, and not for secrets.
#pragma once

#include "common/arithmetic.h"

namespace gradcomp {

struct RandomKey {
  uint32_t low, high;
};

// Joins the key of a call (seed, step, rank) with that of a segment, by SplitMix64's finaliser.
GRADCOMP_INLINE RandomKey random_key(uint64_t call, uint64_t segment) {
  uint64_t bits = call + segment * 0x9e3779b97f4a7c15;
  bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
  bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
  bits ^= bits >> 31;
  return {static_cast<uint32_t>(bits), static_cast<uint32_t>(bits >> 32)};
}

// An index's counter. Neighbours lie far apart, without which two rounds would not hide their
// order.
constexpr uint32_t kCounterStep = 0x9e3779b9;

template <class Words>
GRADCOMP_INLINE Words counter_at(RandomKey key, Words index) {
  return index * kCounterStep + key.low;
}

// 32 bits, of which the high ones are the best. Every step is a bijection, so over all keys a draw
// is exactly uniform. It needs no wide multiply, at which vector units are slow.
template <class Words>
GRADCOMP_INLINE Words scramble(RandomKey key, Words counter) {
  const Words bits = (counter ^ counter >> 16) * 0x21f0aaadu;
  return (bits ^ bits >> 15 ^ key.high) * 0x735a2d97u;
}

GRADCOMP_INLINE uint32_t draw(RandomKey key, uint32_t index) {
  return scramble(key, counter_at(key, index));
}

GRADCOMP_INLINE int64_t draw_below(RandomKey key, int64_t index, int64_t bound) {
  return draw(key, static_cast<uint32_t>(index)) * bound >> 32;
}

// Random-k takes one element from each of k strata, then turns them all by one random shift, which
// gives every element the same chance.
class Strata {
 public:
  GRADCOMP_INLINE Strata(RandomKey key, int64_t k, int64_t size)
      : key_(key), k_(k), size_(size), shift_(draw_below(key, k, size)) {
    wrapped_ = k ? larger<int64_t>(0, (size - shift_) * k / size - 1) : 0;
    while (wrapped_ < k && turned(wrapped_) < size) ++wrapped_;
  }

  // The chosen elements, in increasing order.
  GRADCOMP_INLINE int64_t position(int64_t entry) const {
    const int64_t stratum = entry + wrapped_;
    return stratum < k_ ? turned(stratum) - size_ : turned(stratum - k_);
  }

 private:
  GRADCOMP_INLINE int64_t turned(int64_t stratum) const {
    const int64_t begin = stratum * size_ / k_;
    return shift_ + begin + draw_below(key_, stratum, (stratum + 1) * size_ / k_ - begin);
  }

  RandomKey key_;
  int64_t k_, size_, shift_;
  int64_t wrapped_;  // strata from here on are turned past the end, and so come first
};

}  // namespace gradcomp
