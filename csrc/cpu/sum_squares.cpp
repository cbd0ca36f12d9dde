// Each segment's sum of squares in float64, added in one order on every instruction set.
#include "cpu/formats.h"
#include "cpu/kernels.h"
#include "cpu/parallel.h"

namespace gradcomp::GRADCOMP_ISA {
namespace {

template <class Format, class Real = typename Format::Real>
double sum_chunk(const Segment& segment, Chunk chunk) {
  constexpr int kColumns = 32;
  double columns[kColumns] = {};
  for_vectors<kColumns>(chunk.begin, chunk.end, [&](int64_t begin, int width) {
    Real row[kColumns] = {};
    for_vectors<kLanes<Real>>(0, width, [&](int64_t at, int count) {
      store(row + at, read<Format>(segment.gradient, begin + at, count));
    });
    for (int i = 0; i < kColumns; ++i) columns[i] += double{row[i]} * double{row[i]};
  });
  double sum = 0;
  for (double column : columns) sum += column;
  return sum;
}

}  // namespace

void sum_squares(const Bucket& bucket, double* sums, int threads) {
  Buffer<double> partial(most_chunks(bucket));
  with_format(bucket.dtype, [&](auto format) {
    for_chunks(bucket, threads, [&](const Segment& segment, Chunk chunk) {
      partial[chunk.number] = sum_chunk<decltype(format)>(segment, chunk);
    });
  });
  int64_t chunk = 0;
  for (int64_t number = 0; number < bucket.count; ++number) {
    sums[number] = 0;
    for (int64_t at = 0; at < bucket.segments[number].size; at += kChunk) {
      sums[number] += partial[chunk++];
    }
  }
}

}  // namespace gradcomp::GRADCOMP_ISA
