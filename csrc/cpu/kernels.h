// The CPU kernels. Their sources are compiled once for each instruction set, into the namespace
// that GRADCOMP_ISA names. gradcomp/ops/ documents each contract and checks every argument.
#pragma once

#include "common/packed_payload.h"
#include "common/segment.h"

// Calls X(result, name, parameters) for each kernel.
#define GRADCOMP_KERNELS(X)                                                                       \
  X(void, select, (const Bucket&, void* payload, bool masking, int threads))                      \
  X(void, sample, (const Bucket&, void* payload, uint64_t key, int threads))                      \
  X(void, scatter_mean,                                                                           \
    (const Bucket&, void* payloads, int64_t peers, double divisor, int32_t* status, int threads)) \
  X(void, pack, (const Bucket&, Packing, uint64_t key, void* payload, int threads))               \
  X(void, unpack_mean,                                                                            \
    (const Bucket&, Packing, void* payloads, int64_t peers, double divisor, int32_t* status,      \
     int threads))                                                                                \
  X(int64_t, list_bits, (const int32_t* words, int64_t count, uint32_t* positions, int64_t room)) \
  X(bool, set_bits, (const uint32_t* positions, int64_t listed, int32_t* words, int64_t count))   \
  X(void, multiply, (const Bucket&, int64_t rank, void* left, void* right, int threads))          \
  X(void, project, (const Bucket&, int64_t rank, void* left, void* right, int threads))           \
  X(void, reconstruct,                                                                            \
    (const Bucket&, int64_t rank, void* left, void* right, double divisor, int32_t* status,       \
     int threads))                                                                                \
  X(void, orthonormalise, (const Bucket&, bool redraw, uint64_t key, int threads))                \
  X(void, flatten, (const Bucket&, void* flat, bool masking, int threads))                        \
  X(void, unflatten,                                                                              \
    (const Bucket&, const void* flat, double divisor, int32_t* status, int threads))              \
  X(void, sum_squares, (const Bucket&, double* sums, int threads))

namespace gradcomp {

struct Kernels {
#define GRADCOMP_POINTER(Result, name, parameters) Result(*name) parameters;
  GRADCOMP_KERNELS(GRADCOMP_POINTER)
};

#ifdef GRADCOMP_ISA
namespace GRADCOMP_ISA {
#define GRADCOMP_DECLARATION(Result, name, parameters) Result name parameters;
GRADCOMP_KERNELS(GRADCOMP_DECLARATION)
}  // namespace GRADCOMP_ISA
#endif

}  // namespace gradcomp
