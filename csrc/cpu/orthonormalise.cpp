// Gram-Schmidt on each segment's rows, in float64. Every rank does this to the same input, so the
// sums have one order on every instruction set.
#include "common/factors.h"
#include "common/rounding.h"
#include "cpu/formats.h"
#include "cpu/kernels.h"
#include "cpu/parallel.h"

namespace gradcomp::GRADCOMP_ISA {
namespace {

constexpr int kColumns = 32;  // vectors are padded with zeros to a multiple of this

double dot(const double* a, const double* b, int64_t length) {
  constexpr int lanes = kLanes<double>, parts = kColumns / lanes;
  Vec<double> sums[parts] = {};
  for (int64_t at = 0; at < length; at += kColumns) {
    for (int i = 0; i < parts; ++i) sums[i] += load(a + at + i * lanes) * load(b + at + i * lanes);
  }
  for (int half = parts / 2; half; half /= 2) {
    for (int i = 0; i < half; ++i) sums[i] += sums[i + half];
  }
  return fold<double>(sums[0], Add{});
}

// Makes `vector` a unit one at right angles to those from `basis` up to it. If little enough of it
// is left, that is rounding error: it is zeroed, and the answer is false. NaN stays NaN.
template <class Real>
bool extend_basis(const double* basis, double* vector, int64_t length) {
  int64_t top = 0;  // as an integer, so that the loop is vectorised
  for (int64_t i = 0; i < length; ++i) {
    top = larger(top, bit_cast<int64_t>(__builtin_fabs(vector[i])));
  }
  if (top == 0) return false;
  const double shrink = 1 / larger(kLeastScale<double>, bit_cast<double>(top));
  for (int64_t i = 0; i < length; ++i) vector[i] *= shrink;

  const double before = __builtin_sqrt(dot(vector, vector, length));
  double after = before;
  for (int pass = 0; pass < 2 && (pass == 0 || needs_second_pass(before, after)); ++pass) {
    for (const double* earlier = basis; earlier < vector; earlier += length) {
      const double along = dot(earlier, vector, length);
      for (int64_t i = 0; i < length; ++i) vector[i] -= along * earlier[i];
    }
    after = __builtin_sqrt(dot(vector, vector, length));
  }
  const bool dead = is_dead<Real>(before, after);
  const double factor = dead ? 0 : 1 / after;
  for (int64_t i = 0; i < length; ++i) vector[i] *= factor;
  return !dead;
}

template <class Real>
void orthonormalise_segment(const Segment& segment, Real* rows, bool redraw, uint64_t call_key) {
  const int64_t length = segment.row, padded = divide_up(length, kColumns) * kColumns;
  const RandomKey key = random_key(call_key, segment.key);
  Buffer<double> basis(segment.rows * padded);
  for (int64_t k = 0; k < segment.rows; ++k) {
    double* vector = basis.data() + k * padded;
    for (int64_t i = 0; i < length; ++i) vector[i] = rows[k * length + i];
    for (int64_t i = length; i < padded; ++i) vector[i] = 0;
    if (!extend_basis<Real>(basis.data(), vector, padded) && redraw) {
      for (int64_t i = 0; i < length; ++i) vector[i] = redrawn(key, k * length + i);
      extend_basis<Real>(basis.data(), vector, padded);
    }
    for (int64_t i = 0; i < length; ++i) rows[k * length + i] = static_cast<Real>(vector[i]);
  }
}

}  // namespace

void orthonormalise(const Bucket& bucket, bool redraw, uint64_t key, int threads) {
  with_format(bucket.dtype, [&](auto format) {
    using Real = typename decltype(format)::Real;
    parallel_for(bucket, bucket.count, threads, [&](int64_t number) {
      const Segment& segment = bucket.segments[number];
      orthonormalise_segment(segment, static_cast<Real*>(segment.gradient), redraw, key);
    });
  });
}

}  // namespace gradcomp::GRADCOMP_ISA
