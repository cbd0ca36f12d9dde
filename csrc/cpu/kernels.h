// The CPU kernels. Their sources are compiled once for each instruction set, into the namespace
// that GRADCOMP_ISA names.
#pragma once

#include "common/kernel_list.h"

namespace gradcomp {

struct Kernels {
#define GRADCOMP_POINTER(name, ...) void (*name)(__VA_ARGS__, int threads);
  GRADCOMP_KERNELS(GRADCOMP_POINTER)
};

#ifdef GRADCOMP_ISA
namespace GRADCOMP_ISA {
#define GRADCOMP_DECLARATION(name, ...) void name(__VA_ARGS__, int threads);
GRADCOMP_KERNELS(GRADCOMP_DECLARATION)
}  // namespace GRADCOMP_ISA
#endif

}  // namespace gradcomp
