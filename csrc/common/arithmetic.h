// Element arithmetic, for scalars and vectors alike. Every operation rounds once, in the order
// written (the build forbids contraction), so that results equal gradcomp/ops/reference/.
#pragma once

#include <cfloat>
#include <cstdint>
#include <cstring>
#include <type_traits>

// Always inlined, so that the linker never has to choose between instruction sets.
#ifdef __CUDACC__
#define GRADCOMP_INLINE __host__ __device__ __forceinline__
#else
#define GRADCOMP_INLINE inline __attribute__((always_inline))
#endif
#define GRADCOMP_LAMBDA __attribute__((always_inline))

namespace gradcomp {

template <class To, class From>
GRADCOMP_INLINE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

template <class T>
GRADCOMP_INLINE T larger(T a, T b) {
  return a > b ? a : b;
}

template <class T>
GRADCOMP_INLINE T smaller(T a, T b) {
  return a < b ? a : b;
}

struct Add {
  template <class T>
  GRADCOMP_INLINE T operator()(T a, T b) const {
    return a + b;
  }
};

struct Larger {
  template <class T>
  GRADCOMP_INLINE T operator()(T a, T b) const {
    return larger(a, b);
  }
};

struct Smaller {
  template <class T>
  GRADCOMP_INLINE T operator()(T a, T b) const {
    return smaller(a, b);
  }
};

GRADCOMP_INLINE int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }

// How many of `count` increasing values are below `bound`.
template <class ValueAt>
GRADCOMP_INLINE int count_below(int count, int64_t bound, ValueAt value_at) {
  int low = 0;
  while (low < count) {
    const int middle = low + (count - low) / 2;
    if (value_at(middle) < bound) {
      low = middle + 1;
    } else {
      count = middle;
    }
  }
  return low;
}

// A float's bits. Without the sign they order as its magnitude does, with NaN above infinity.
template <class Real>
using KeyOf = std::conditional_t<sizeof(Real) == 4, int32_t, int64_t>;

template <class Key>
constexpr Key kMagnitudeBits = static_cast<Key>(~uint64_t{0} >> (65 - 8 * sizeof(Key)));

// Rounds to the nearest even, in the low half of each word.
template <class Words, class Floats>
GRADCOMP_INLINE Words to_bfloat16(Floats value) {
  const Words bits = bit_cast<Words>(value);
  return value == value ? (bits + 0x7fff + (bits >> 16 & 1)) >> 16 : Words{} + 0x7fc0;
}

// Folds `gradient` into `momentum`, as torch.optim.SGD does, and returns the update.
template <class Value, class Real>
GRADCOMP_INLINE Value apply_momentum(Value gradient, Value& momentum, Real beta, bool nesterov) {
  momentum = momentum * beta + gradient;
  return nesterov ? gradient + momentum * beta : momentum;
}

// The float32 that a sparse entry carries. Finite values stay finite, and the residual keeps
// whatever did not fit.
GRADCOMP_INLINE float entry_value(float value) { return value; }

GRADCOMP_INLINE float entry_value(double value) {
  if (value > FLT_MAX && value <= DBL_MAX) return FLT_MAX;
  if (value < -FLT_MAX && value >= -DBL_MAX) return -FLT_MAX;
  return static_cast<float>(value);
}

}  // namespace gradcomp
