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
    finish_streaming();
  }
  if (out_of_memory) throw std::bad_alloc();
}

struct Chunk {
  int64_t number;   // among all of the bucket's chunks
  int64_t segment;  // which of the bucket's segments it lies in
  int64_t begin, end;
};

inline int64_t most_chunks(const Bucket& bucket) { return bucket.count + bucket.elements / kChunk; }

struct Cut {
  int64_t extent, step;
};

// Calls body(segment, chunk) for each step through the extent that `cut` gives for each segment.
template <class CutOf, class Body>
void for_pieces(const Bucket& bucket, int threads, CutOf cut, Body body) {
  int64_t count = 0;
  for (int64_t segment = 0; segment < bucket.count; ++segment) {
    const auto [extent, step] = cut(bucket.segments[segment]);
    count += (extent + step - 1) / step;
  }
  Buffer<Chunk> chunks(count);
  for (int64_t segment = 0, number = 0; segment < bucket.count; ++segment) {
    const auto [extent, step] = cut(bucket.segments[segment]);
    for (int64_t begin = 0; begin < extent; begin += step, ++number) {
      chunks[number] = {number, segment, begin, smaller(begin + step, extent)};
    }
  }
  parallel_for(bucket, count, threads,
               [&](int64_t task) { body(bucket.segments[chunks[task].segment], chunks[task]); });
}

template <class Body>
void for_chunks(const Bucket& bucket, int threads, Body body) {
  const auto cut = [](const Segment& segment) { return Cut{segment.size, kChunk}; };
  for_pieces(bucket, threads, cut, body);
}

// Chunks of whole rows, in fours, which tends to keep their starts aligned.
template <class Body>
void for_row_chunks(const Bucket& bucket, int threads, Body body) {
  const auto cut = [](const Segment& segment) {
    return Cut{segment.size, (kChunk / (4 * segment.row) + 1) * 4 * segment.row};
  };
  for_pieces(bucket, threads, cut, body);
}

// Calls body(run) for runs of whole segments, each of which ends once it has `enough` elements.
// Offsets in a run's segments still count from the start of `bucket`.
template <class Body>
void for_runs(const Bucket& bucket, int64_t enough, Body body) {
  for (int64_t done = 0; done < bucket.count;) {
    Bucket run{bucket.dtype, bucket.segments + done, 0, 0, bucket.entries, bucket.words};
    do {
      run.elements += run.segments[run.count++].size;
    } while (++done < bucket.count && run.elements < enough);
    body(run);
  }
}

}  // namespace gradcomp::GRADCOMP_ISA
