// The products of each segment's matrix M with thin factors.
#include "common/factors.h"
#include "cpu/kernels.h"
#include "cpu/parallel.h"
#include "cpu/prologue.h"

namespace gradcomp::GRADCOMP_ISA {
namespace {

constexpr int kTerms = 4;
constexpr int kRows = kVectorBytes == 64 ? 4 : 2;  // with kTerms, as many sums as fit in registers
constexpr int64_t kStrip = 1024;                   // columns that are worked on together

// Vectors at even distances, each with a weight.
template <class Real>
struct Terms {
  const Real* vectors;
  int64_t vector_stride;
  const Real* weights;
  int64_t weight_stride;

  Terms from(int64_t term) const {
    return {vectors + term * vector_stride, vector_stride, weights + term * weight_stride,
            weight_stride};
  }
};

template <class Real>
struct Into {
  Real* total;
  GRADCOMP_INLINE void operator()(int64_t at, Vec<Real> sum, int count) const {
    store(total + at, sum, count);
  }
};

// Calls keep(position, sum, lanes in use) along `start` plus Count terms times `factor`.
template <int Count, class Real, class Keep>
GRADCOMP_INLINE void add_few(const Real* start, int64_t length, Terms<Real> terms, Real factor,
                             Keep keep) {
  Real weights[Count];
  for (int i = 0; i < Count; ++i) weights[i] = terms.weights[i * terms.weight_stride] * factor;
  for_vectors<kLanes<Real>>(0, length, [&](int64_t at, int count) GRADCOMP_LAMBDA {
    Vec<Real> sum = load(start + at, count);
    for (int i = 0; i < Count; ++i) {
      sum += load(terms.vectors + i * terms.vector_stride + at, count) * weights[i];
    }
    keep(at, sum, count);
  });
}

// The same for any number of terms, added in their order. Partial sums go in `total`.
template <class Real, class Keep>
GRADCOMP_INLINE void add_terms(const Real* start, Real* total, int64_t length, Terms<Real> terms,
                               int64_t count, Real factor, Keep keep) {
  for (; count > kTerms; count -= kTerms, terms = terms.from(kTerms), start = total) {
    add_few<kTerms>(start, length, terms, factor, Into<Real>{total});
  }
  if (count == 1) return add_few<1>(start, length, terms, factor, keep);
  if (count == 2) return add_few<2>(start, length, terms, factor, keep);
  if (count == 3) return add_few<3>(start, length, terms, factor, keep);
  add_few<kTerms>(start, length, terms, factor, keep);
}

// The dot products of up to kRows rows with up to Count vectors. Missing ones repeat the last.
template <int Count, class Real>
void multiply_block(const Real* rows, int64_t row_count, const Real* vectors, int64_t vector_count,
                    const Segment& segment, Real* products) {
  const int64_t length = segment.row;
  Vec<Real> sums[kRows][Count] = {};
  for_vectors<kLanes<Real>>(0, length, [&](int64_t at, int count) GRADCOMP_LAMBDA {
    Vec<Real> factors[Count];
    for (int k = 0; k < Count; ++k) {
      factors[k] = load(vectors + smaller<int64_t>(k, vector_count - 1) * length + at, count);
    }
    for (int i = 0; i < kRows; ++i) {
      const Vec<Real> row = load(rows + smaller<int64_t>(i, row_count - 1) * length + at, count);
      for (int k = 0; k < Count; ++k) sums[i][k] += row * factors[k];
    }
  });
#pragma GCC unroll 4
  for (int i = 0; i < kRows; ++i) {
#pragma GCC unroll 4
    for (int k = 0; k < Count; ++k) {
      if (i < row_count && k < vector_count) {
        products[k * segment.rows + i] = fold<Real>(sums[i][k], Add{});
      }
    }
  }
}

template <class Format, class Real = typename Format::Real>
void multiply_chunk(const Segment& segment, Chunk chunk, int64_t rank, const Real* right,
                    Real* left, bool streaming) {
  const Prologue<Format> prologue(segment, streaming);
  const Buffer<Real> buffer(kRows * segment.row);
  Real* const rows = buffer.data();
  for (int64_t begin = chunk.begin; begin < chunk.end; begin += kRows * segment.row) {
    const int64_t size = smaller(kRows * segment.row, chunk.end - begin);
    for_vectors<kLanes<Real>>(0, size, [&](int64_t at, int count) GRADCOMP_LAMBDA {
      prologue.prefetch(begin + at);
      const Vec<Real> value = prologue.accumulate(begin + at, count);
      prologue.keep(begin + at, value, count);
      store(rows + at, value);
    });
    for (int64_t k = 0; k < rank; k += kTerms) {
      const auto block = rank - k == 1 ? multiply_block<1, Real> : multiply_block<kTerms, Real>;
      block(rows, size / segment.row, right + k * segment.row, rank - k, segment,
            left + k * segment.rows + begin / segment.row);
    }
  }
}

template <class Real>
void project_strip(const Segment& segment, Chunk strip, int64_t rank, const Real* left,
                   Real* right) {
  const int64_t width = strip.end - strip.begin, rows = segment.rows, length = segment.row;
  Real* matrix = static_cast<Real*>(segment.gradient) + strip.begin;
  right += strip.begin;
  for (int64_t k = 0; k < rank; ++k) std::memset(right + k * length, 0, width * sizeof(Real));
  for (int64_t row = 0; row < rows; row += kTerms) {
    for (int64_t k = 0; k < rank; ++k) {
      const Terms<Real> terms{matrix + row * length, length, left + k * rows + row, 1};
      Real* const total = right + k * length;
      // The next rows are fetched a part for each k, so that memory is never idle.
      const int64_t first = kTerms * k / rank, last = kTerms * (k + 1) / rank;
      add_terms<Real>(total, total, width, terms, smaller<int64_t>(kTerms, rows - row), 1,
                      [&](int64_t at, Vec<Real> sum, int count) GRADCOMP_LAMBDA {
                        for (int64_t i = first; i < last; ++i) {
                          __builtin_prefetch(terms.vectors + (kTerms + i) * length + at, 0, 2);
                        }
                        store(total + at, sum, count);
                      });
    }
  }
  // From the last row, which is the likeliest to be in the cache still.
  for (int64_t row = rows - 1; row >= 0; --row) {
    Real* const total = matrix + row * length;
    add_terms<Real>(total, total, width, {right, length, left + row, rows}, rank, -1,
                    Into<Real>{total});
  }
}

template <class Format, class Real = typename Format::Real>
void reconstruct_chunk(const Segment& segment, Chunk chunk, int64_t rank, const Real* left,
                       const Real* right, Real weight, bool streaming, int32_t* status) {
  alignas(kVectorBytes) Real zeros[kStrip] = {}, total[kStrip];
  const int64_t length = segment.row, first = chunk.begin / length, last = chunk.end / length;
  Writer<Format> output(segment.gradient, streaming);
  for (int64_t column = 0; column < length; column += kStrip) {
    const int64_t width = smaller(kStrip, length - column);
    for (int64_t row = first; row < last; ++row) {
      add_terms(zeros, total, width, {right + column, length, left + row, segment.rows}, rank,
                weight, [&](int64_t at, Vec<Real> sum, int count) GRADCOMP_LAMBDA {
                  output.write(row * length + column + at, sum, count);
                });
    }
  }
  output.report(status);
}

}  // namespace

void multiply(const Bucket& bucket, int64_t rank, void* left, void* right, int threads) {
  with_format(bucket.dtype, [&](auto format) {
    using Format = decltype(format);
    for_row_chunks(bucket, threads, [&](const Segment& segment, Chunk chunk) {
      const Factors<typename Format::Real> factors(segment, rank, left, right);
      multiply_chunk<Format>(segment, chunk, rank, factors.right, factors.left,
                             is_streamed(bucket));
    });
  });
}

// A strip's sums run down all its rows, so threads need no sum between them.
void project(const Bucket& bucket, int64_t rank, void* left, void* right, int threads) {
  with_format(bucket.dtype, [&](auto format) {
    for_pieces(
        bucket, threads, [](const Segment& segment) { return Cut{segment.row, kStrip}; },
        [&](const Segment& segment, Chunk strip) {
          const Factors<typename decltype(format)::Real> factors(segment, rank, left, right);
          project_strip(segment, strip, rank, factors.left, factors.right);
        });
  });
}

void reconstruct(const Bucket& bucket, int64_t rank, void* left, void* right, double divisor,
                 int32_t* status, int threads) {
  with_format(bucket.dtype, [&](auto format) {
    using Format = decltype(format);
    using Real = typename Format::Real;
    for_row_chunks(bucket, threads, [&](const Segment& segment, Chunk chunk) {
      const Factors<Real> factors(segment, rank, left, right);
      reconstruct_chunk<Format>(segment, chunk, rank, factors.left, factors.right,
                                static_cast<Real>(segment.scale / divisor), is_streamed(bucket),
                                status);
    });
  });
}

}  // namespace gradcomp::GRADCOMP_ISA
