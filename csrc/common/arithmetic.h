// Element arithmetic, for scalars and vectors alike. Every operation rounds once, in the order
// written (the build forbids contraction), so that results equal gradcomp/ops/reference.py.
#pragma once

#include <cfloat>
#include <cstdint>

// Always inlined, so that the linker never has to choose between instruction sets.
#define GRADCOMP_INLINE inline __attribute__((always_inline))
#define GRADCOMP_LAMBDA __attribute__((always_inline))

namespace gradcomp {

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
