// What a kernel is told about a bucket: one row of pointers and scalars for each tensor.
#pragma once

#include <cstdint>

namespace gradcomp {

enum class DType { float32, float64, float16, bfloat16 };

// Bits that kernels set in a step's status word. They never clear one.
enum Status : int32_t { kNonFinite = 1, kDamaged = 2 };

// One tensor, as a flat run of memory. State is float64 for float64 gradients and float32 for the
// rest. Kernels read the old state and write the new beside it, so that a step can be dropped.
// A null pointer means that the method has no such state.
struct Segment {
  void* gradient;
  int64_t size;
  int64_t offset;  // sum of `size` over the earlier segments

  const void* momentum;
  void* new_momentum;
  const void* residual;
  void* new_residual;
  double gain;  // multiplies the gradient as it is read
  double beta;
  bool nesterov;

  double scale;   // multiplies what is written out
  int64_t keep;   // entries in a sparse payload, or bytes in a packed one
  int64_t first;  // sum of `keep` over the earlier segments
  uint64_t key;   // gives it random draws of its own

  // The tensor as a matrix, for the kernels that ask. Only a last row can be short.
  int64_t row, rows;
  int64_t columns_before, rows_before;  // sums of these two over the earlier segments

  int64_t words, words_before;  // of its part of a payload, where `keep` does not give that
};

struct Bucket {
  DType dtype;
  const Segment* segments;
  int64_t count;
  int64_t elements;  // sum of `size`
  int64_t entries;   // sum of `keep`
  int64_t words;     // sum of `words`
};

}  // namespace gradcomp
