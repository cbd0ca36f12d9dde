// The operands of `combine`.
#pragma once

#include <cstdint>

namespace gradcomp {

// In a list of these, each output takes the weighted sum of the inputs since the last output.
// Operand i of segment j lies at addresses[j * operands + i].
struct Term {
  double weight;
  int32_t is_output;
  int32_t is_wide;  // in the type of state, and not in the bucket's own
};

}  // namespace gradcomp
