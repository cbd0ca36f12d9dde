// A thread works on a patch: four quads of four elements. A quad is one access where it is aligned,
// and all four are asked for before any is used, which keeps memory busy.
#pragma once

#include <cuda_fp16.h>

#include "cuda/block.h"

namespace gradcomp::cuda {

constexpr int kQuad = 4, kPatch = kQuad * kQuad;
constexpr int kChunk = kThreads * kPatch;  // the elements of a block's patches

template <class T>
struct Patch {
  T at[kPatch];  // quad after quad
};

// Calls body(i) for each of a patch's elements.
template <class Body>
GRADCOMP_DEVICE void for_patch(Body body) {
#pragma unroll
  for (int i = 0; i < kPatch; ++i) body(i);
}

// Where a patch lies, and how much of each quad exists.
struct Place {
  int64_t first;
  int stride;
  int counts[kQuad];
  bool in_quads;  // none is cut short, and they are aligned alike

  // `stride` is a multiple of a quad.
  static GRADCOMP_DEVICE Place in_run(int64_t first, int stride, int64_t end) {
    const int left = static_cast<int>(larger<int64_t>(0, end - first));
    Place place{first, stride, {}, left % kQuad == 0 || left >= 3 * stride + kQuad};
#pragma unroll
    for (int j = 0; j < kQuad; ++j) place.counts[j] = larger(0, smaller(kQuad, left - j * stride));
    return place;
  }

  // This thread's part of a segment's `chunk`. A warp's quads lie side by side.
  static GRADCOMP_DEVICE Place in_chunk(int64_t chunk, int64_t size) {
    return in_run(chunk * kChunk + warp() * (kWarp * kPatch) + lane() * kQuad, kWarp * kQuad, size);
  }

  // A quad from each of four rows.
  static GRADCOMP_DEVICE Place in_matrix(int64_t row, int64_t column, int64_t rows,
                                         int64_t length) {
    Place place{row * length + column, static_cast<int>(length), {}, length % kQuad == 0};
    const int width = larger(0, smaller(kQuad, static_cast<int>(length - column)));
#pragma unroll
    for (int j = 0; j < kQuad; ++j) place.counts[j] = row + j < rows ? width : 0;
    return place;
  }

  GRADCOMP_DEVICE bool has(int i) const { return i % kQuad < counts[i / kQuad]; }
  GRADCOMP_DEVICE int64_t offset(int i) const { return int64_t{stride} * (i / kQuad) + i % kQuad; }
};

template <class T>
struct alignas(sizeof(T) == 2 ? 8 : 16) Quad {
  T at[kQuad];
};

template <class T>
GRADCOMP_DEVICE bool moves_in_quads(const T* first, const Place& place) {
  return place.in_quads && reinterpret_cast<uintptr_t>(first) % alignof(Quad<T>) == 0;
}

// Elements that do not exist are zero.
template <class T>
GRADCOMP_DEVICE Patch<T> load(const T* data, const Place& place) {
  data += place.first;
  Patch<T> patch{};
  if (moves_in_quads(data, place)) {
    Quad<T> quads[kQuad] = {};
#pragma unroll
    for (int j = 0; j < kQuad; ++j) {
      if (place.counts[j])
        quads[j] = *reinterpret_cast<const Quad<T>*>(data + place.offset(j * kQuad));
    }
    for_patch([&](int i) { patch.at[i] = quads[i / kQuad].at[i % kQuad]; });
  } else {
    for_patch([&](int i) {
      if (place.has(i)) patch.at[i] = data[place.offset(i)];
    });
  }
  return patch;
}

template <class T>
GRADCOMP_DEVICE void store(T* data, const Place& place, const Patch<T>& patch) {
  data += place.first;
  if (moves_in_quads(data, place)) {
#pragma unroll
    for (int i = 0; i < kPatch; i += kQuad) {
      const Quad<T> quad{{patch.at[i], patch.at[i + 1], patch.at[i + 2], patch.at[i + 3]}};
      if (place.counts[i / kQuad]) *reinterpret_cast<Quad<T>*>(data + place.offset(i)) = quad;
    }
  } else {
    for_patch([&](int i) {
      if (place.has(i)) data[place.offset(i)] = patch.at[i];
    });
  }
}

GRADCOMP_DEVICE float widen(uint16_t half, bool is_bfloat16) {
  return is_bfloat16 ? bit_cast<float>(uint32_t{half} << 16) : __half2float(__ushort_as_half(half));
}

GRADCOMP_DEVICE uint16_t narrow(float value, bool is_bfloat16) {
  return is_bfloat16 ? static_cast<uint16_t>(to_bfloat16<uint32_t>(value))
                     : __half_as_ushort(__float2half_rn(value));
}

// The type of a gradient is a branch and not a template, which halves the build.
template <class Real>
GRADCOMP_DEVICE Patch<Real> read(DType dtype, const void* data, const Place& place) {
  if (sizeof(Real) == 8 || dtype == DType::float32)
    return load(static_cast<const Real*>(data), place);
  const Patch<uint16_t> halves = load(static_cast<const uint16_t*>(data), place);
  Patch<Real> values;
  for_patch([&](int i) { values.at[i] = widen(halves.at[i], dtype == DType::bfloat16); });
  return values;
}

// With a `status`, it reports any value that is not finite once rounded to `dtype`.
template <class Real>
GRADCOMP_DEVICE void write(DType dtype, void* data, const Place& place, Patch<Real> values,
                           int32_t* status) {
  if (sizeof(Real) == 8 || dtype == DType::float32) {
    store(static_cast<Real*>(data), place, values);
  } else {
    Patch<uint16_t> halves;
    for_patch([&](int i) {
      halves.at[i] = narrow(static_cast<float>(values.at[i]), dtype == DType::bfloat16);
      values.at[i] = widen(halves.at[i], dtype == DType::bfloat16);
    });
    store(static_cast<uint16_t*>(data), place, halves);
  }
  bool overflows = false;
  for_patch([&](int i) { overflows |= !(fabs(values.at[i]) < INFINITY) && place.has(i); });
  if (status && overflows) set_flags<int32_t>(status, kNonFinite);
}

template <class Real>
using Key = std::make_unsigned_t<KeyOf<Real>>;

template <class Real>
GRADCOMP_DEVICE Key<Real> key_of(Real value) {
  return bit_cast<Key<Real>>(value) & kMagnitudeBits<Key<Real>>;
}

}  // namespace gradcomp::cuda
