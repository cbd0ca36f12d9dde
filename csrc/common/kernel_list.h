// The kernels that every device has. gradcomp/ops/ documents each and checks every argument.
#pragma once

#include "common/packed_payload.h"
#include "common/segment.h"
#include "common/term.h"

// Calls X(name, parameters...) for each. A device adds a last parameter that says where to run.
#define GRADCOMP_KERNELS(X)                                                                      \
  X(select, const Bucket&, void* payload, bool masking)                                          \
  X(sample, const Bucket&, void* payload, uint64_t key)                                          \
  X(scatter_mean, const Bucket&, void* payloads, int64_t peers, double divisor, int32_t* status) \
  X(add_entries, const Bucket&, void* payload)                                                   \
  X(pack_indices, const Bucket&, int32_t* entries, int width, void* payload)                     \
  X(unpack_indices, const Bucket&, void* payloads, int64_t peers, int32_t* entries, int width)   \
  X(pack, const Bucket&, Packing, uint64_t key, void* payload)                                   \
  X(unpack_mean, const Bucket&, Packing, void* payloads, int64_t peers, double divisor,          \
    int32_t* status)                                                                             \
  X(list_bits, const int32_t* words, int64_t count, uint32_t* positions, int64_t room,           \
    int64_t* listed)                                                                             \
  X(set_bits, const uint32_t* positions, int64_t listed, int32_t* words, int64_t count,          \
    int32_t* status)                                                                             \
  X(multiply, const Bucket&, int64_t rank, void* left, void* right)                              \
  X(project, const Bucket&, int64_t rank, void* left, void* right)                               \
  X(reconstruct, const Bucket&, int64_t rank, void* left, void* right, double divisor,           \
    int32_t* status)                                                                             \
  X(orthonormalise, const Bucket&, bool redraw, uint64_t key)                                    \
  X(flatten, const Bucket&, void* flat, bool masking)                                            \
  X(unflatten, const Bucket&, const void* flat, double divisor, int32_t* status)                 \
  X(combine, const Bucket&, const Term* terms, int operands, void* const* addresses)             \
  X(sum_squares, const Bucket&, double* sums)
