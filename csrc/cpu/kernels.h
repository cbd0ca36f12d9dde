// The CPU kernels. Their sources are compiled once for each instruction set, into the namespace
// that GRADCOMP_ISA names.
#pragma once

#include "common/kernel_list.h"

// Those that every device has, and those that only the CPU has.
#define GRADCOMP_CPU_KERNELS(X)                                                          \
  GRADCOMP_KERNELS(X)                                                                    \
  X(thin, const Bucket&, void* payload, uint64_t key)                                    \
  X(shorten, const Bucket&, Scheme, int bits, const uint32_t* payload, uint8_t* message, \
    int64_t* length)                                                                     \
  X(restore, const Bucket&, Scheme, int bits, const uint8_t* message, int64_t length,    \
    uint32_t* payload, int32_t* status)

namespace gradcomp {

enum class Scheme { zero_runs, omega, repeats };

struct Kernels {
#define GRADCOMP_POINTER(name, ...) void (*name)(__VA_ARGS__, int threads);
  GRADCOMP_CPU_KERNELS(GRADCOMP_POINTER)
};

#ifdef GRADCOMP_ISA
namespace GRADCOMP_ISA {
#define GRADCOMP_DECLARATION(name, ...) void name(__VA_ARGS__, int threads);
GRADCOMP_CPU_KERNELS(GRADCOMP_DECLARATION)
}  // namespace GRADCOMP_ISA
#endif

}  // namespace gradcomp
