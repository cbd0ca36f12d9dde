// Splits a bucket over threads. The pieces depend on sizes alone, so results never depend on the
// thread count. OpenMP shares torch's pool, whose spinning workers would fight a pool of our own.
#pragma once

#include <new>

#include "common/segment.h"
#include "cpu/buffer.h"

namespace gradcomp::GRADCOMP_ISA {

constexpr int64_t kChunk = 1 << 17;

// A bucket this large does not stay in the cache until it is next read.
inline bool is_streamed(const Bucket& bucket) { return bucket.elements >= 1 << 20; }

template <class Body>
void parallel_for(const Bucket& bucket, int64_t tasks, int threads, Body body) {
  [[maybe_unused]] const bool worthwhile = threads > 1 && tasks > 1 && bucket.elements >= kChunk;
  bool out_of_memory = false;
#ifdef _OPENMP
#pragma omp parallel for schedule(dynamic) num_threads(threads) if (worthwhile) \
    reduction(|| : out_of_memory)
#endif
  for (int64_t task = 0; task < tasks; ++task) {
    try {
      body(task);
    } catch (const std::bad_alloc&) {
      out_of_memory = true;
    }
    if (is_streamed(bucket)) finish_streaming();
  }
  if (out_of_memory) throw std::bad_alloc();
}

struct Chunk {
  int64_t number;   // among all of the bucket's chunks
  int64_t segment;  // which of the bucket's segments it lies in
  int64_t begin, end;
};

inline int64_t most_chunks(const Bucket& bucket) { return bucket.count + bucket.elements / kChunk; }

template <class Body>
void for_chunks(const Bucket& bucket, int threads, Body body) {
  Buffer<Chunk> chunks(most_chunks(bucket));
  int64_t count = 0;
  for (int64_t segment = 0; segment < bucket.count; ++segment) {
    const int64_t size = bucket.segments[segment].size;
    for (int64_t begin = 0; begin < size; begin += kChunk, ++count) {
      chunks[count] = {count, segment, begin, smaller(begin + kChunk, size)};
    }
  }
  parallel_for(bucket, count, threads,
               [&](int64_t task) { body(bucket.segments[chunks[task].segment], chunks[task]); });
}

}  // namespace gradcomp::GRADCOMP_ISA
