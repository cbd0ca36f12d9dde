// Finds the k largest magnitudes in an array of floats, seen as integers of the same width.
#pragma once

#include "cpu/buffer.h"

namespace gradcomp::GRADCOMP_ISA {

// Unused lanes are -1, which is below every magnitude.
template <class Key>
GRADCOMP_INLINE Vec<Key> magnitudes(const Key* keys, int count) {
  const Vec<Key> loaded = load(keys, count) & kMagnitudeBits<Key>;
  return count == kLanes<Key> ? loaded : loaded | (lane_numbers<Key>() >= Key(count));
}

template <class Key>
int64_t count_above(const Key* keys, int64_t size, Key bound) {
  Vec<Key> counts{};
  for_vectors<kLanes<Key>>(
      0, size, [&](int64_t at, int count) { counts -= magnitudes(keys + at, count) > bound; });
  return sum_lanes<Key>(counts);
}

// The k-th largest magnitude, a bit at a time. On an array in the cache, counting with vectors
// beats partitioning, whose branches cannot be predicted.
template <class Key>
Key bisect(const Key* keys, int64_t size, int64_t k) {
  Key found = 0;
  for (Key bit = kMagnitudeBits<Key> / 2 + 1; bit; bit >>= 1) {
    if (count_above(keys, size, (found | bit) - 1) >= k) found |= bit;
  }
  return found;
}

// The k-th largest magnitude. A sample brackets it, and one pass keeps only what lies between the
// brackets. The sample decides the speed, never the answer.
template <class Key>
Key kth_largest(const Key* keys, int64_t size, int64_t k) {
  constexpr int64_t kSamples = 512;
  if (size <= 4 * kSamples) return bisect(keys, size, k);

  Key sample[kSamples];
  const int64_t stride = size / kSamples;
  for (int64_t i = 0; i < kSamples; ++i) {
    // The jitter keeps the sample from following one column of a matrix.
    const uint64_t jitter = static_cast<uint32_t>(i * 0x9e3779b9u);
    sample[i] = keys[i * stride + (jitter * stride >> 32)];
  }
  const double share = static_cast<double>(k) / size;
  const int64_t rank = static_cast<int64_t>(share * kSamples);
  const int64_t margin = 3 + static_cast<int64_t>(4 * __builtin_sqrt(rank * (1 - share)));
  const Key high = rank > margin ? bisect(sample, kSamples, rank - margin) : kMagnitudeBits<Key>;
  const Key low = rank + margin < kSamples ? bisect(sample, kSamples, rank + margin) : 0;

  Buffer<Key> between(size);
  int64_t kept = 0;
  Vec<Key> above_high{}, from_high{}, from_low{};
  for_vectors<kLanes<Key>>(0, size, [&](int64_t at, int count) {
    const Vec<Key> key = magnitudes(keys + at, count);
    above_high -= key > high;
    from_high -= key > high - 1;
    from_low -= key > low - 1;
    const uint32_t inside =
        greater_bits<Key>(key, Vec<Key>{} + low) & greater_bits<Key>(Vec<Key>{} + high, key);
    kept += compress(between.data() + kept, key, inside);
  });

  if (k <= sum_lanes<Key>(above_high) || k > sum_lanes<Key>(from_low)) return bisect(keys, size, k);
  const int64_t left = k - sum_lanes<Key>(from_high);
  if (left <= 0) return high;
  if (left > kept) return low;
  return 2 * kept <= size ? kth_largest(between.data(), kept, left)
                          : bisect(between.data(), kept, left);
}

// Writes the positions of the k largest magnitudes in increasing order, and returns the least of
// those magnitudes. Ties go to the lower position.
template <class Key>
Key find_largest(const Key* keys, int64_t size, int64_t k, const Buffer<Key>& positions) {
  const Key least = kth_largest(keys, size, k);
  int64_t ties = k - count_above(keys, size, least);
  Key* next = positions.data();
  for_vectors<kLanes<Key>>(0, size, [&](int64_t at, int count) {
    const Vec<Key> key = magnitudes(keys + at, count);
    uint32_t taken = greater_bits<Key>(key, Vec<Key>{} + least);
    uint32_t tied = greater_bits<Key>(key, Vec<Key>{} + (least - 1)) ^ taken;
    for (; ties && tied; --ties, tied &= tied - 1) taken |= tied & -tied;
    next += compress(next, lane_numbers<Key>() + static_cast<Key>(at), taken);
  });
  return least;
}

}  // namespace gradcomp::GRADCOMP_ISA
