// CUDA's float16, as the compiler's own.
#pragma once

#include "common/arithmetic.h"

inline float __half2float(_Float16 value) { return value; }
inline _Float16 __float2half_rn(float value) { return static_cast<_Float16>(value); }
inline _Float16 __ushort_as_half(uint16_t bits) { return gradcomp::bit_cast<_Float16>(bits); }
inline uint16_t __half_as_ushort(_Float16 value) { return gradcomp::bit_cast<uint16_t>(value); }
