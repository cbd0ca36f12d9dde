// The products of each segment's matrix M with thin factors, four vectors at a time.
#include "common/factors.h"
#include "cuda/prologue.h"

namespace gradcomp::cuda {
namespace {

// A block's patches make a rectangle of a matrix, and it takes a few steps in one direction.
template <int StepsAcross, int StepsDown>
struct Tiling {
  int lanes, groups;  // patches across and down
  int across, down;   // blocks

  GRADCOMP_INLINE Tiling(const Segment& segment)
      : lanes(lanes_for(divide_up(segment.row, kQuad), kWarp)),
        groups(kThreads / lanes),
        across(static_cast<uint32_t>(segment.row - 1) / width() + 1),
        down(static_cast<uint32_t>(segment.rows - 1) / height() + 1) {}

  GRADCOMP_INLINE int width() const { return StepsAcross * lanes * kQuad; }
  GRADCOMP_INLINE int height() const { return StepsDown * groups * kQuad; }
  static int64_t blocks(const Segment& segment) {
    const Tiling tiling(segment);
    return int64_t{tiling.across} * tiling.down;
  }
};

constexpr int kSteps = 4;

// The left factor MQ sums along rows, and the right factor MᵀP down columns.
template <bool Left>
using ProductTiling = Tiling<Left ? kSteps : 1, Left ? 1 : kSteps>;

struct Job {
  Bucket bucket;
  int64_t rank;
  void *lefts, *rights;
  Numbering products, partials, summers, patches;
  void* sums;  // each block's part of the factor, for every block along the direction of the sum
};

// What one of the two factors of a segment looks like.
template <bool Left>
struct Side {
  int64_t length;
  int parts;

  GRADCOMP_INLINE Side(const Segment& segment)
      : length(Left ? segment.rows : segment.row),
        parts(Left ? ProductTiling<Left>(segment).across : ProductTiling<Left>(segment).down) {}
};

// For the left factor, M is what waits to be sent, and is left in the new residual.
template <class Real, bool Left>
__global__ void multiply_tiles(Job job) {
  __shared__ Real of_threads[kPatch][kThreads + 1];
  const Piece piece = piece_of(job.products);
  const Segment segment = job.bucket.segments[piece.segment];
  const ProductTiling<Left> tiling(segment);
  const Factors<Real> factors(segment, job.rank, job.lefts, job.rights);
  const auto* matrix = static_cast<const Real*>(Left ? segment.new_residual : segment.gradient);
  const int across = piece.index % tiling.across, down = piece.index / tiling.across;
  const int64_t top = int64_t{down} * tiling.height(), side = int64_t{across} * tiling.width();
  const int64_t length = Left ? segment.rows : segment.row,
                summed = Left ? segment.row : segment.rows;
  Real* const part = static_cast<Real*>(job.sums) + job.partials.firsts[piece.segment] +
                     (Left ? across : down) * job.rank * length;

  for (int64_t k = 0; k < job.rank; k += kQuad) {
    Patch<Real> sums{};  // a quad for each vector
    int64_t row = top + threadIdx.x / tiling.lanes * kQuad;
    int64_t column = side + (threadIdx.x & (tiling.lanes - 1)) * kQuad;
    int64_t& along = Left ? column : row;
    for (int step = 0; step < kSteps && along < summed; ++step) {
      const Place place = Place::in_matrix(row, column, segment.rows, segment.row);
      const Patch<Real> given = load<Real>(Left ? factors.right : factors.left,
                                           Place::in_matrix(k, along, job.rank, summed));
      Patch<Real> values;
      if (Left && k == 0) {
        keep(segment, place, values = accumulate<Real>(job.bucket.dtype, segment, place));
      } else {
        values = load(matrix, place);
      }
      for_patch([&](int i) {
        const int vector = i / kQuad, own = i % kQuad;
#pragma unroll
        for (int j = 0; j < kQuad; ++j) {
          sums.at[i] = fma(values.at[Left ? own * kQuad + j : j * kQuad + own],
                           given.at[vector * kQuad + j], sums.at[i]);
        }
      });
      along += (Left ? tiling.lanes : tiling.groups) * kQuad;
    }

    for_patch([&](int i) { of_threads[i][threadIdx.x] = sums.at[i]; });
    __syncthreads();
    const int terms = Left ? tiling.lanes : tiling.groups, results = kThreads / terms * kQuad;
    for (int i = threadIdx.x; i < kQuad * results; i += kThreads) {
      const int vector = i / results, result = i & (results - 1), quad = result / kQuad;
      const int64_t position = (Left ? top : side) + result;
      if (k + vector >= job.rank || position >= length) continue;
      Real sum = 0;
      for (int term = 0; term < terms; ++term) {
        // Each quad starts at another term, so that they read from different banks.
        const int thread = Left ? quad * terms + ((term + quad * kQuad) & (terms - 1))
                                : term * tiling.lanes + quad;
        sum += of_threads[vector * kQuad + result % kQuad][thread];
      }
      part[(k + vector) * length + position] = sum;
    }
    __syncthreads();
  }
}

template <class Real, bool Left>
__global__ void sum_parts(Job job) {
  const Piece piece = piece_of(job.summers);
  const Segment segment = job.bucket.segments[piece.segment];
  const Side<Left> side(segment);
  const int64_t size = job.rank * side.length, i = int64_t{piece.index} * kThreads + threadIdx.x;
  if (i >= size) return;
  const Real* const parts = static_cast<Real*>(job.sums) + job.partials.firsts[piece.segment] + i;
  Real sum = 0;
#pragma unroll 8
  for (int part = 0; part < side.parts; ++part) sum += parts[part * size];
  const Factors<Real> factors(segment, job.rank, job.lefts, job.rights);
  (Left ? factors.left : factors.right)[i] = sum;
}

// Takes PQᵀ out of M, or overwrites the gradient with a multiple of it, one term after another.
template <class Real, bool Subtracts>
__global__ void expand_factors(Job job, double divisor, int32_t* status) {
  const Piece piece = piece_of(job.patches);
  const Segment segment = job.bucket.segments[piece.segment];
  const Tiling<1, 1> tiling(segment);
  const Factors<Real> factors(segment, job.rank, job.lefts, job.rights);
  const int64_t row =
      int64_t{piece.index / tiling.across} * tiling.height() + threadIdx.x / tiling.lanes * kQuad;
  const int64_t column = int64_t{piece.index % tiling.across} * tiling.width() +
                         (threadIdx.x & (tiling.lanes - 1)) * kQuad;
  const Place place = Place::in_matrix(row, column, segment.rows, segment.row);
  const Real weight = Subtracts ? -1 : static_cast<Real>(segment.scale / divisor);

  Patch<Real> total{};
  if (Subtracts) total = load(static_cast<const Real*>(segment.gradient), place);
  for (int64_t k = 0; k < job.rank; k += kQuad) {
    const Patch<Real> left =
        load<Real>(factors.left, Place::in_matrix(k, row, job.rank, segment.rows));
    const Patch<Real> right =
        load<Real>(factors.right, Place::in_matrix(k, column, job.rank, segment.row));
#pragma unroll
    for (int vector = 0; vector < kPatch; vector += kQuad) {
      for_patch([&](int i) {
        total.at[i] += right.at[vector + i % kQuad] * (left.at[vector + i / kQuad] * weight);
      });
    }
  }
  if (Subtracts) return store(static_cast<Real*>(segment.gradient), place, total);
  write(job.bucket.dtype, segment.gradient, place, total, status);
}

template <class Real, bool Left>
void find_factor(const Bucket& bucket, int64_t rank, void* left, void* right,
                 const Stream& stream) {
  Job job{{}, rank, left, right, {}, {}, {}, {}, nullptr};
  Real* sums;
  Workspace workspace(bucket, job.bucket);
  workspace.number(job.products, ProductTiling<Left>::blocks);
  workspace.number(job.partials, [=](Side<Left> side) { return side.parts * rank * side.length; });
  workspace.number(job.summers,
                   [=](Side<Left> side) { return divide_up(rank * side.length, kThreads); });
  if (!Left) workspace.number(job.patches, Tiling<1, 1>::blocks);
  workspace.room(sums, job.partials.total);
  workspace.commit(stream);
  job.sums = sums;
  launch(stream, multiply_tiles<Real, Left>, job.products.total, job);
  launch(stream, sum_parts<Real, Left>, job.summers.total, job);
  if (!Left) launch(stream, expand_factors<Real, true>, job.patches.total, job, 1.0, nullptr);
}

}  // namespace

void multiply(const Bucket& bucket, int64_t rank, void* left, void* right, const Stream& stream) {
  with_real(bucket.dtype, [&](auto real) {
    find_factor<decltype(real), true>(bucket, rank, left, right, stream);
  });
}

void project(const Bucket& bucket, int64_t rank, void* left, void* right, const Stream& stream) {
  with_real(bucket.dtype, [&](auto real) {
    find_factor<decltype(real), false>(bucket, rank, left, right, stream);
  });
}

void reconstruct(const Bucket& bucket, int64_t rank, void* left, void* right, double divisor,
                 int32_t* status, const Stream& stream) {
  Job job{{}, rank, left, right, {}, {}, {}, {}, nullptr};
  Workspace workspace(bucket, job.bucket);
  workspace.number(job.patches, Tiling<1, 1>::blocks);
  workspace.commit(stream);
  with_real(bucket.dtype, [&](auto real) {
    launch(stream, expand_factors<decltype(real), false>, job.patches.total, job, divisor, status);
  });
}

}  // namespace gradcomp::cuda
