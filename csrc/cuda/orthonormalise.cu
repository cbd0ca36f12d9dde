// Gram-Schmidt on each segment's rows, in float64, by a block for each segment. A thread keeps to
// its own elements of every vector, so only sums pass between threads.
#include "common/factors.h"
#include "common/rounding.h"
#include "cuda/block.h"

namespace gradcomp::cuda {
namespace {

constexpr int kBasisThreads = 512;
constexpr int kAtOnce = 4;  // earlier vectors that are taken out together

struct Products {
  double with[kAtOnce];

  GRADCOMP_DEVICE Products operator+(Products other) const {
#pragma unroll
    for (int j = 0; j < kAtOnce; ++j) other.with[j] += with[j];
    return other;
  }
};

template <class Body>
GRADCOMP_DEVICE void for_own(int length, Body body) {
#pragma unroll 4
  for (int i = threadIdx.x; i < length; i += kBasisThreads) body(i);
}

GRADCOMP_DEVICE double root_of_sum(double squares) {
  return sqrt(across_threads(squares, kBasisThreads, Add{}));
}

// Takes `count` unit vectors out of `vector`. Returns this thread's sum of squares of what is left.
GRADCOMP_DEVICE double take_out(const double* units, int count, double* vector, int length) {
  Products along{};
  for_own(length, [&](int i) {
#pragma unroll
    for (int j = 0; j < kAtOnce; ++j) {
      if (j < count) along.with[j] += units[int64_t{j} * length + i] * vector[i];
    }
  });
  along = across_threads(along, kBasisThreads, Add{});
  double squares = 0;
  for_own(length, [&](int i) {
    double value = vector[i];
#pragma unroll
    for (int j = 0; j < kAtOnce; ++j) {
      if (j < count) value -= along.with[j] * units[int64_t{j} * length + i];
    }
    vector[i] = value;
    squares += value * value;
  });
  return squares;
}

// Makes vector `k` of `basis` from value_at(i), at right angles to the earlier ones. Returns what
// brings it to unit length, or zero if nothing is left of it. NaN stays NaN.
template <class Real, class ValueAt>
GRADCOMP_DEVICE double extend_basis(double* basis, int k, int length, ValueAt value_at) {
  double* const vector = basis + int64_t{k} * length;
  double shrink = 1, squares = 0;
  if (sizeof(Real) == 8) {  // the squares of a float32 are in range as they are
    int64_t top = 0;
    for_own(length, [&](int i) { top = larger(top, bit_cast<int64_t>(fabs(value_at(i)))); });
    top = across_threads(top, kBasisThreads, Larger{});
    shrink = 1 / larger<double>(kLeastScale<double>, bit_cast<double>(top));
  }
  for_own(length, [&](int i) {
    const double value = vector[i] = value_at(i) * shrink;
    squares += value * value;
  });
  const double before = root_of_sum(squares);
  if (!is_finite(before)) return __builtin_nan("");

  double after = before;
  for (int pass = 0; k && pass < 2 && (pass == 0 || needs_second_pass(before, after)); ++pass) {
    for (int first = 0; first < k; first += kAtOnce) {
      squares = take_out(basis + int64_t{first} * length, k - first, vector, length);
    }
    after = root_of_sum(squares);
  }
  return is_dead<Real>(before, after) ? 0 : 1 / after;
}

template <class Real>
__global__ void __launch_bounds__(kBasisThreads)
    orthonormalise_segments(Bucket bucket, double* bases, bool redraw, uint64_t call_key) {
  const Segment segment = bucket.segments[blockIdx.x];
  const RandomKey key = random_key(call_key, segment.key);
  const int length = static_cast<int>(segment.row);
  double* const basis = bases + segment.offset;
  for (int k = 0; k < segment.rows; ++k) {
    const int64_t first = int64_t{k} * length;
    Real* const row = static_cast<Real*>(segment.gradient) + first;
    double factor = 0;
    for (int attempt = 0; factor == 0 && attempt <= redraw; ++attempt) {
      factor = extend_basis<Real>(basis, k, length, [&](int i) {
        return attempt ? redrawn(key, first + i) : double{row[i]};
      });
    }
    for_own(length, [&](int i) { row[i] = static_cast<Real>(basis[first + i] *= factor); });
  }
}

}  // namespace

void orthonormalise(const Bucket& bucket, bool redraw, uint64_t key, const Stream& stream) {
  Bucket on_device;
  double* bases;
  Workspace workspace(bucket, on_device);
  workspace.room(bases, bucket.elements);
  workspace.commit(stream);
  with_real(bucket.dtype, [&](auto real) {
    launch<kBasisThreads>(stream, orthonormalise_segments<decltype(real)>, bucket.count, on_device,
                          bases, redraw, key);
  });
}

}  // namespace gradcomp::cuda
