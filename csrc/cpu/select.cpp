// Exact top-k, random-k and priority sampling, fused with the momentum and residual update.
//
// The one pass over the tensor also notes the largest magnitude in each block of 16 elements. The
// k largest elements all lie in the k blocks with the largest maxima (ties to the lower index, for
// both), so only those blocks are read again. No input makes a second dense pass necessary.
#include "common/random.h"
#include "common/sparse_payload.h"
#include "cpu/kernels.h"
#include "cpu/largest.h"
#include "cpu/parallel.h"
#include "cpu/prologue.h"

namespace gradcomp::GRADCOMP_ISA {
namespace {

constexpr int kBlock = 16;
constexpr int kPrefetchAhead = 32;

// Where a segment's block maxima start. Each segment has room to end on a whole vector.
int64_t maxima_offset(int64_t elements_before, int64_t segments_before) {
  return elements_before / kBlock + segments_before * (kLanes<int32_t> + 1);
}

// Reduces `Vectors` consecutive vectors, from key_at(0) on, to the maxima of that many elements.
template <class Key, int Vectors, class KeyAt>
GRADCOMP_INLINE Vec<Key> block_maxima(KeyAt key_at, int first = 0) {
  if constexpr (Vectors == 1) {
    return key_at(first);
  } else {
    const Vec<Key> left = block_maxima<Key, Vectors / 2>(key_at, first);
    return pair_maxima<Key>(left, block_maxima<Key, Vectors / 2>(key_at, first + Vectors / 2));
  }
}

template <class Format, class Rank, class Key = typename Format::Key>
void accumulate_chunk(const Segment& segment, Chunk chunk, Key* maxima, bool streaming, Rank rank) {
  constexpr int lanes = kLanes<Key>;
  const Prologue<Format> prologue(segment, streaming);
  for (int64_t begin = chunk.begin; begin < chunk.end; begin += kBlock * lanes) {
    Vec<Key> keys[kBlock];
    const int64_t size = smaller<int64_t>(kBlock * lanes, chunk.end - begin);
    for (int64_t unused = size / lanes; unused < kBlock; ++unused) keys[unused] = Vec<Key>{};
    for_vectors<lanes>(0, size, [&](int64_t at, int count) GRADCOMP_LAMBDA {
      const auto value = rank(prologue.accumulate(begin + at, count), begin + at);
      prologue.keep(begin + at, value, count);
      keys[at / lanes] = bit_cast<Vec<Key>>(value) & kMagnitudeBits<Key>;
    });
    store(maxima + begin / kBlock, block_maxima<Key, kBlock>([&](int i) { return keys[i]; }));
  }
}

// Writes the positions of the `keep` largest of `keys`, looking only in the blocks that matter.
template <class Key>
void find_by_blocks(const Key* keys, int64_t size, int64_t keep, const Key* maxima,
                    const Buffer<Key>& positions) {
  const Key least = find_largest(maxima, (size + kBlock - 1) / kBlock, keep, positions);

  Buffer<Key> candidates(keep * kBlock), origins(keep * kBlock);
  int64_t found = 0;
  for (int64_t i = 0; i < keep; ++i) {
    __builtin_prefetch(keys + int64_t{kBlock} * positions[smaller(i + kPrefetchAhead, keep - 1)]);
    const int64_t begin = int64_t{kBlock} * positions[i];
    for_vectors<kLanes<Key>>(begin, smaller(begin + kBlock, size), [&](int64_t at, int count) {
      const Vec<Key> key = magnitudes(keys + at, count);
      const uint32_t bits = greater_bits<Key>(key, Vec<Key>{} + (least - 1));
      compress(origins.data() + found, lane_numbers<Key>() + static_cast<Key>(at), bits);
      found += compress(candidates.data() + found, key, bits);
    });
  }

  find_largest(candidates.data(), found, keep, positions);
  for (int64_t i = 0; i < keep; ++i) positions[i] = origins[positions[i]];
}

template <class Key>
void find(const Segment& segment, int64_t count, const Key* maxima, const Buffer<Key>& positions) {
  const auto* keys = static_cast<const Key*>(segment.new_residual);
  if (count * kBlock < segment.size) {
    find_by_blocks(keys, segment.size, count, maxima, positions);
  } else {
    find_largest(keys, segment.size, count, positions);
  }
}

// Moves the entries at `positions` from the new residual to the payload.
template <class Real, class Key>
void take(const Segment segment, const Buffer<Key>& positions, Entry* entries, bool masking) {
  const int64_t keep = segment.keep;
  Real* residual = static_cast<Real*>(segment.new_residual);
  Real* masked = masking ? static_cast<Real*>(segment.new_momentum) : nullptr;
  for (int64_t i = 0; i < keep; ++i) {
    const Key at = positions[i], ahead = positions[smaller(i + kPrefetchAhead, keep - 1)];
    __builtin_prefetch(residual + ahead, 1);
    if (masked) __builtin_prefetch(masked + ahead, 1);
    entries[i] = take_entry(segment, at, residual[at], masking);
  }
}

// A priority is a value over a whole number from 1 to 2^23.
constexpr int kDivisorBits = 23;

template <class Words>
GRADCOMP_INLINE Words divisor_at(RandomKey key, Words index) {
  return (scramble(key, counter_at(key, index)) >> (32 - kDivisorBits)) + 1;
}

// Sends all but the least of the `count` priorities at `positions`, which sets their least
// magnitude, or all of them if the segment has no more.
template <class Real, class Key>
void take_by_priority(const Segment segment, int64_t count, const Buffer<Key>& positions,
                      RandomKey key, Entry* entries) {
  const Key* keys = static_cast<const Key*>(segment.new_residual);
  Buffer<Key> priorities(count);
  int64_t dropped = count;
  Key least = count > segment.keep ? kMagnitudeBits<Key> : -1;
  for (int64_t i = 0; i < count; ++i) {
    __builtin_prefetch(keys + positions[smaller(i + kPrefetchAhead, count - 1)]);
    const Key magnitude = (priorities[i] = keys[positions[i]]) & kMagnitudeBits<Key>;
    if (magnitude <= least) least = magnitude, dropped = i;
  }
  const Key floor = bit_cast<Key>(bit_cast<Real>(larger<Key>(0, least)) * (1 << kDivisorBits));
  for (int64_t sent = 0; sent < segment.keep; ++sent) {
    const int64_t i = sent + (sent >= dropped);
    const auto divisor = static_cast<int32_t>(divisor_at(key, static_cast<uint32_t>(positions[i])));
    const Key value = bit_cast<Key>(bit_cast<Real>(priorities[i]) * divisor);
    const Key raised = larger<Key>(value & kMagnitudeBits<Key>, floor & kMagnitudeBits<Key>);
    entries[sent] = {static_cast<int32_t>(positions[i]),
                     entry_value(bit_cast<Real>(raised | (value & ~kMagnitudeBits<Key>)))};
  }
}

constexpr auto kByValue = [](auto, const Segment&) {
  return [](auto values, int64_t) GRADCOMP_LAMBDA { return values; };
};

// Accumulates the bucket, then calls choose(format, segment, its block maxima, room for positions).
// ranker(format, segment) gives what turns a vector of values at a position into those to compare.
template <class Ranker, class Choose>
void accumulate_and_choose(const Bucket& bucket, int threads, Ranker ranker, Choose choose) {
  with_format(bucket.dtype, [&](auto format) {
    using Format = decltype(format);
    using Key = typename Format::Key;
    Buffer<Key> maxima(maxima_offset(bucket.elements, bucket.count));
    const auto maxima_of = [&](int64_t segment) {
      return maxima.data() + maxima_offset(bucket.segments[segment].offset, segment);
    };
    for_chunks(bucket, threads, [&](const Segment& segment, Chunk chunk) {
      accumulate_chunk<Format>(segment, chunk, maxima_of(chunk.segment), is_streamed(bucket),
                               ranker(format, segment));
    });
    parallel_for(bucket, bucket.count, threads, [&](int64_t number) {
      const Segment& segment = bucket.segments[number];
      if (segment.keep) choose(format, segment, maxima_of(number), Buffer<Key>(segment.keep + 1));
    });
  });
}

}  // namespace

void select(const Bucket& bucket, void* payload, bool masking, int threads) {
  const auto choose = [&](auto format, const Segment& segment, auto maxima, const auto& positions) {
    using Format = decltype(format);
    find(segment, segment.keep, maxima, positions);
    take<typename Format::Real>(segment, positions, entries_of(bucket, segment, payload), masking);
  };
  accumulate_and_choose(bucket, threads, kByValue, choose);
}

void sample(const Bucket& bucket, void* payload, uint64_t call_key, int threads) {
  const auto choose = [&](auto format, const Segment& segment, auto maxima, const auto& positions) {
    using Real = typename decltype(format)::Real;
    using Key = typename decltype(format)::Key;
    const int64_t keep = segment.keep, size = segment.size;
    const Strata strata(random_key(call_key, segment.key), keep, size);
    for (int64_t i = 0; i < keep; ++i) positions[i] = static_cast<Key>(strata.position(i));
    Entry* entries = entries_of(bucket, segment, payload);
    take<Real>(segment, positions, entries, false);
    const Key most_finite = bit_cast<Key>(Real(__builtin_inf())) - 1;
    if (count_above(maxima, divide_up(size, kBlock), most_finite)) {
      entries[0].value = __builtin_nanf("");
    }
  };
  accumulate_and_choose(bucket, threads, kByValue, choose);
}

void thin(const Bucket& bucket, void* payload, uint64_t call_key, int threads) {
  const auto ranker = [&](auto format, const Segment& segment) {
    using Real = typename decltype(format)::Real;
    using Words = Vec<uint32_t, kLanes<Real>>;
    const RandomKey key = random_key(call_key, segment.key);
    const Words lanes = __builtin_convertvector(lane_numbers<Real>(), Words);
    return [=](Vec<Real> values, int64_t at) GRADCOMP_LAMBDA {
      const auto divisors = Vec<int32_t, kLanes<Real>>(divisor_at(key, lanes + uint32_t(at)));
      return values / __builtin_convertvector(divisors, Vec<Real>);
    };
  };
  const auto choose = [&](auto format, const Segment& segment, auto maxima, const auto& positions) {
    const int64_t count = smaller(segment.keep + 1, segment.size);
    find(segment, count, maxima, positions);
    take_by_priority<typename decltype(format)::Real>(segment, count, positions,
                                                      random_key(call_key, segment.key),
                                                      entries_of(bucket, segment, payload));
  };
  accumulate_and_choose(bucket, threads, ranker, choose);
}

}  // namespace gradcomp::GRADCOMP_ISA
