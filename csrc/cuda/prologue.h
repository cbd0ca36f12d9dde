// The start of every encoder: read the gradient, apply momentum and add the residual.
#pragma once

#include "cuda/patch.h"

namespace gradcomp::cuda {

enum class NewMomentum { kept, zeroed, unwritten };

// Returns what is waiting to be sent.
template <class Real>
GRADCOMP_DEVICE Patch<Real> accumulate(DType dtype, const Segment& segment, const Place& place,
                                       NewMomentum wanted = NewMomentum::kept) {
  Patch<Real> momentum{}, residual{};
  if (segment.momentum) momentum = load(static_cast<const Real*>(segment.momentum), place);
  if (segment.residual) residual = load(static_cast<const Real*>(segment.residual), place);
  Patch<Real> values = read<Real>(dtype, segment.gradient, place);

  const Real gain = static_cast<Real>(segment.gain), beta = static_cast<Real>(segment.beta);
  for_patch([&](int i) { values.at[i] *= gain; });
  if (segment.momentum) {
    for_patch([&](int i) {
      values.at[i] = apply_momentum(values.at[i], momentum.at[i], beta, segment.nesterov);
      if (wanted == NewMomentum::zeroed) momentum.at[i] = 0;
    });
    if (wanted != NewMomentum::unwritten)
      store(static_cast<Real*>(segment.new_momentum), place, momentum);
  }
  if (segment.residual) for_patch([&](int i) { values.at[i] += residual.at[i]; });
  return values;
}

template <class Real>
GRADCOMP_DEVICE void keep(const Segment& segment, const Place& place, const Patch<Real>& unsent) {
  if (segment.new_residual) store(static_cast<Real*>(segment.new_residual), place, unsent);
}

}  // namespace gradcomp::cuda
