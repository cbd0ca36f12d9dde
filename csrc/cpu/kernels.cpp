#include "cpu/kernels.h"

namespace gradcomp::GRADCOMP_ISA {

#define GRADCOMP_NAME(Result, name, parameters) name,
extern const Kernels kernels = {GRADCOMP_KERNELS(GRADCOMP_NAME)};

}  // namespace gradcomp::GRADCOMP_ISA
