#include "cpu/kernels.h"

namespace gradcomp::GRADCOMP_ISA {

#define GRADCOMP_NAME(name, ...) name,
extern const Kernels kernels = {GRADCOMP_CPU_KERNELS(GRADCOMP_NAME)};

}  // namespace gradcomp::GRADCOMP_ISA
