// The CUDA kernels, as the host calls them. Each queues its work on a stream, and does not wait.
#pragma once

#include <cstddef>
#include <functional>

#include "common/kernel_list.h"

namespace gradcomp::cuda {

struct Stream {
  void* handle;  // on the current device
  // Asked at most once in a call, for memory that work on this stream may use until it ends.
  std::function<void*(size_t)> allocate;
};

#define GRADCOMP_CUDA_DECLARATION(name, ...) void name(__VA_ARGS__, const Stream&);
GRADCOMP_KERNELS(GRADCOMP_CUDA_DECLARATION)

// Why the current device cannot run these kernels, or null.
const char* obstacle();

}  // namespace gradcomp::cuda
