// The CPU kernels. Their sources are compiled once for each instruction set, into the namespace
// that GRADCOMP_ISA names. gradcomp/ops/ documents each contract and checks every argument.
#pragma once

#include "common/segment.h"

namespace gradcomp {

struct Kernels {
  void (*select)(const Bucket&, void* payload, bool masking, int threads);
  void (*scatter_mean)(const Bucket&, void* payloads, int64_t peers, double divisor,
                       int32_t* status, int threads);
  void (*flatten)(const Bucket&, void* flat, bool masking, int threads);
  void (*unflatten)(const Bucket&, const void* flat, double divisor, int32_t* status, int threads);
  void (*sum_squares)(const Bucket&, double* sums, int threads);
};

#ifdef GRADCOMP_ISA
namespace GRADCOMP_ISA {

void select(const Bucket&, void* payload, bool masking, int threads);
void scatter_mean(const Bucket&, void* payloads, int64_t peers, double divisor, int32_t* status,
                  int threads);
void flatten(const Bucket&, void* flat, bool masking, int threads);
void unflatten(const Bucket&, const void* flat, double divisor, int32_t* status, int threads);
void sum_squares(const Bucket&, double* sums, int threads);

}  // namespace GRADCOMP_ISA
#endif

}  // namespace gradcomp
