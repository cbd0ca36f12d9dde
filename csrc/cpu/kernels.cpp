#include "cpu/kernels.h"

namespace gradcomp::GRADCOMP_ISA {

extern const Kernels kernels = {select, scatter_mean, flatten, unflatten, sum_squares};

}  // namespace gradcomp::GRADCOMP_ISA
