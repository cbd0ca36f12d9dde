// What the threads of a block do together. All of them must make each call. Sums are added in an
// order that depends on sizes alone, so that replicas on any GPUs agree.
#pragma once

#include "cuda/launch.h"

#define GRADCOMP_DEVICE __device__ __forceinline__

namespace gradcomp::cuda {

constexpr int kWarp = 32;
constexpr unsigned kAllLanes = ~0u;

GRADCOMP_DEVICE int lane() { return threadIdx.x % kWarp; }
GRADCOMP_DEVICE int warp() { return threadIdx.x / kWarp; }

// The least power of two that is `wanted` or more, up to `most`.
GRADCOMP_INLINE int lanes_for(int64_t wanted, int most) {
  int lanes = 1;
  while (lanes < most && lanes < wanted) lanes *= 2;
  return lanes;
}

// The part of a segment that this block has.
struct Piece {
  int segment;
  int index, count;  // among the segment's blocks
};

GRADCOMP_DEVICE Piece piece_of(const Numbering& blocks) {
  int low = 0;
  for (int high = blocks.segments; high - low > 1;) {
    const int middle = (low + high) / 2;
    (blocks.firsts[middle] <= blockIdx.x ? low : high) = middle;
  }
  const int first = static_cast<int>(blocks.firsts[low]);
  return {low, static_cast<int>(blockIdx.x) - first,
          static_cast<int>(blocks.firsts[low + 1]) - first};
}

template <class T>
GRADCOMP_DEVICE T swap_with_lane(T value, int distance) {
  struct Words {
    uint32_t at[sizeof(T) / 4];
  } words = bit_cast<Words>(value);
#pragma unroll
  for (uint32_t& word : words.at) word = __shfl_xor_sync(kAllLanes, word, distance);
  return bit_cast<T>(words);
}

// Combines each run of `lanes` threads within a warp, and gives all of them the result.
template <class T, class Combine>
GRADCOMP_DEVICE T across_lanes(T value, int lanes, Combine combine) {
#pragma unroll
  for (int distance = 1; distance < kWarp; distance *= 2) {
    if (distance < lanes) value = combine(value, swap_with_lane(value, distance));
  }
  return value;
}

// The same for runs of any power of two, up to the whole block.
template <class T, class Combine>
GRADCOMP_DEVICE T across_threads(T value, int threads, Combine combine) {
  __shared__ T of_warps[kWarp];
  value = across_lanes(value, threads, combine);
  if (threads <= kWarp) return value;
  if (lane() == 0) of_warps[warp()] = value;
  __syncthreads();
  const int last = threads / kWarp - 1;
  value = of_warps[(warp() & ~last) + (lane() & last)];
  __syncthreads();
  return across_lanes(value, last + 1, combine);
}

template <class T>
struct Scanned {
  T before, total;  // of the earlier threads, and of all
};

template <class T>
GRADCOMP_DEVICE Scanned<T> scan(T value) {
  __shared__ T of_warps[kThreads / kWarp];
  T through = value;
#pragma unroll
  for (int distance = 1; distance < kWarp; distance *= 2) {
    const T earlier = __shfl_up_sync(kAllLanes, through, distance);
    if (lane() >= distance) through += earlier;
  }
  if (lane() == kWarp - 1) of_warps[warp()] = through;
  __syncthreads();
  Scanned<T> result{through - value, 0};
#pragma unroll
  for (int other = 0; other < kThreads / kWarp; ++other) {
    if (other < warp()) result.before += of_warps[other];
    result.total += of_warps[other];
  }
  __syncthreads();
  return result;
}

// Whether this is the last of `blocks` to get here. That one can then `reread` what all have
// written, which saves a launch, and no block waits. `arrived` starts at zero and ends there.
GRADCOMP_DEVICE bool arrives_last(unsigned* arrived, int blocks) {
  __threadfence();
  __syncthreads();
  const unsigned last = blocks - 1;
  if (!__syncthreads_or(threadIdx.x == 0 && atomicInc(arrived, last) == last)) return false;
  __threadfence();
  return true;
}

template <class T>
GRADCOMP_DEVICE T reread(const T* written_by_another_block) {
  return *const_cast<const volatile T*>(written_by_another_block);
}

// Replaces each block's count with the sum of those before it. Returns the sum of all.
GRADCOMP_DEVICE uint64_t scan_counts(uint64_t* counts, int blocks) {
  uint64_t total = 0;
  for (int first = 0; first < blocks; first += kThreads) {
    const int i = first + threadIdx.x;
    const Scanned<uint64_t> sums = scan<uint64_t>(i < blocks ? reread(counts + i) : 0);
    if (i < blocks) counts[i] = total + sums.before;
    total += sums.total;
  }
  return total;
}

// Reads first, since all threads of a launch may want to set the same bits.
template <class Word>
GRADCOMP_DEVICE void set_flags(Word* word, Word bits) {
  if (bits && (*word & bits) != bits) atomicOr(word, bits);
}

}  // namespace gradcomp::cuda
