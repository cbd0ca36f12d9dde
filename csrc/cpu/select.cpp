// Exact top-k and random-k, fused with the momentum and residual update.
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

template <class Format, class Key = typename Format::Key>
void accumulate_chunk(const Segment& segment, Chunk chunk, Key* maxima, bool streaming) {
  constexpr int lanes = kLanes<Key>;
  const Prologue<Format> prologue(segment, streaming);
  for (int64_t begin = chunk.begin; begin < chunk.end; begin += kBlock * lanes) {
    Vec<Key> keys[kBlock];
    const int64_t size = smaller<int64_t>(kBlock * lanes, chunk.end - begin);
    for (int64_t unused = size / lanes; unused < kBlock; ++unused) keys[unused] = Vec<Key>{};
    for_vectors<lanes>(0, size, [&](int64_t at, int count) GRADCOMP_LAMBDA {
      const auto value = prologue.accumulate(begin + at, count);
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

// Accumulates the bucket, then calls choose(format, segment, its block maxima, room for positions).
template <class Choose>
void accumulate_and_choose(const Bucket& bucket, int threads, Choose choose) {
  with_format(bucket.dtype, [&](auto format) {
    using Format = decltype(format);
    using Key = typename Format::Key;
    Buffer<Key> maxima(maxima_offset(bucket.elements, bucket.count));
    const auto maxima_of = [&](int64_t segment) {
      return maxima.data() + maxima_offset(bucket.segments[segment].offset, segment);
    };
    for_chunks(bucket, threads, [&](const Segment& segment, Chunk chunk) {
      accumulate_chunk<Format>(segment, chunk, maxima_of(chunk.segment), is_streamed(bucket));
    });
    parallel_for(bucket, bucket.count, threads, [&](int64_t number) {
      const Segment& segment = bucket.segments[number];
      if (segment.keep) choose(format, segment, maxima_of(number), Buffer<Key>(segment.keep));
    });
  });
}

}  // namespace

void select(const Bucket& bucket, void* payload, bool masking, int threads) {
  const auto choose = [&](auto format, const Segment& segment, auto maxima, const auto& positions) {
    using Format = decltype(format);
    const auto* keys = static_cast<const typename Format::Key*>(segment.new_residual);
    if (segment.keep * kBlock < segment.size) {
      find_by_blocks(keys, segment.size, segment.keep, maxima, positions);
    } else {
      find_largest(keys, segment.size, segment.keep, positions);
    }
    take<typename Format::Real>(segment, positions, entries_of(bucket, segment, payload), masking);
  };
  accumulate_and_choose(bucket, threads, choose);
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
  accumulate_and_choose(bucket, threads, choose);
}

}  // namespace gradcomp::GRADCOMP_ISA
