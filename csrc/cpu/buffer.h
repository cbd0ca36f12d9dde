// Uninitialised scratch memory. Kernels avoid std::vector: the linker keeps one copy of its
// functions, and that could be the copy for an instruction set which the processor lacks.
#pragma once

#include <new>

#include "cpu/simd.h"

namespace gradcomp::GRADCOMP_ISA {

template <class T>
class Buffer {
 public:
  // There is room for one vector past the end, which compress() needs.
  explicit Buffer(int64_t size)
      : data_(static_cast<T*>(operator new((size + kVectorBytes / 4) * sizeof(T), kAlignment))) {}
  ~Buffer() { operator delete(data_, kAlignment); }
  Buffer(const Buffer&) = delete;
  Buffer& operator=(const Buffer&) = delete;

  T* data() const { return data_; }
  T& operator[](int64_t at) const { return data_[at]; }

 private:
  static constexpr std::align_val_t kAlignment{kVectorBytes};
  T* data_;
};

}  // namespace gradcomp::GRADCOMP_ISA
