#include <stdexcept>
#include <string>

#include "cuda/launch.h"

namespace gradcomp::cuda {
namespace {

__global__ void nothing() {}

}  // namespace

void check(cudaError_t result) {
  if (result == cudaSuccess) return;
  throw std::runtime_error(std::string("gradcomp's CUDA call failed: ") +
                           cudaGetErrorString(result));
}

const char* obstacle() {
  cudaFuncAttributes attributes;
  const cudaError_t result = cudaFuncGetAttributes(&attributes, nothing);
  return result == cudaSuccess ? nullptr : cudaGetErrorString(result);
}

size_t Workspace::note(void* pointer, Region& region, size_t bytes) {
  constexpr size_t kAlignment = 128;
  const size_t offset = region.bytes;
  region.pointers.emplace_back(pointer, offset);
  region.bytes += divide_up(bytes, kAlignment) * kAlignment;
  return offset;
}

void Workspace::commit(const Stream& stream) {
  const auto queue = static_cast<cudaStream_t>(stream.handle);
  auto* const base = static_cast<char*>(stream.allocate(sent_.bytes + zeroed_.bytes + bare_.bytes));
  char* start = base;
  for (const Region* region : {&sent_, &zeroed_, &bare_}) {
    for (const auto& [pointer, offset] : region->pointers) {
      const char* const address = start + offset;
      memcpy(pointer, &address, sizeof address);
    }
    start += region->bytes;
  }
  // The driver takes so much from ordinary memory at once, without waiting for the stream.
  constexpr size_t kMostAtOnce = 64 << 10;
  for (size_t done = 0; done < sent_.bytes; done += kMostAtOnce) {
    check(cudaMemcpyAsync(base + done, staged_.data() + done,
                          smaller(kMostAtOnce, sent_.bytes - done), cudaMemcpyHostToDevice, queue));
  }
  if (zeroed_.bytes) check(cudaMemsetAsync(base + sent_.bytes, 0, zeroed_.bytes, queue));
}

}  // namespace gradcomp::cuda
