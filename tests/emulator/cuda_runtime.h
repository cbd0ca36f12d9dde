// As much of CUDA as csrc/cuda/ uses, for the host's compiler. scheduler.cpp runs the threads.
#pragma once

#include <math.h>

#include <cstdint>
#include <cstring>
#include <functional>
#include <utility>

#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(...)
// Nothing else in this library is thread-local, which lets the scheduler find and poison it all.
#define __shared__ static thread_local

struct dim3 {
  unsigned x;
  dim3(unsigned size = 1) : x(size) {}
};
extern dim3 threadIdx, blockIdx, gridDim;

namespace emulator {

struct Site {
  const char* file;
  int line;
  Site(const char* at_file = __builtin_FILE(), int at_line = __builtin_LINE())
      : file(at_file), line(at_line) {}
};

// Returns what went wrong, or null.
const char* run_grid(unsigned blocks, unsigned threads, const std::function<void()>& thread);

bool block_barrier(bool vote, Site site);
void warp_barrier(Site site);
uint64_t value_of_lane(unsigned mask, uint64_t mine, int lane, Site site);

template <class T>
T shuffle(unsigned mask, T value, int lane, Site site) {
  uint64_t bits = 0;
  memcpy(&bits, &value, sizeof value);
  bits = value_of_lane(mask, bits, lane, site);
  memcpy(&value, &bits, sizeof value);
  return value;
}

}  // namespace emulator

inline void __syncthreads(emulator::Site site = {}) { emulator::block_barrier(false, site); }
inline bool __syncthreads_or(bool vote, emulator::Site site = {}) {
  return emulator::block_barrier(vote, site);
}
inline void __syncwarp(emulator::Site site = {}) { emulator::warp_barrier(site); }
inline void __threadfence() {}

template <class T>
T __shfl_sync(unsigned mask, T value, int lane, emulator::Site site = {}) {
  return emulator::shuffle(mask, value, lane, site);
}
template <class T>
T __shfl_xor_sync(unsigned mask, T value, int distance, emulator::Site site = {}) {
  return emulator::shuffle(mask, value, (threadIdx.x % 32) ^ distance, site);
}
template <class T>
T __shfl_up_sync(unsigned mask, T value, int distance, emulator::Site site = {}) {
  const int lane = threadIdx.x % 32;
  return emulator::shuffle(mask, value, lane < distance ? lane : lane - distance, site);
}

// Threads give way only at barriers and shuffles, so any update is atomic.
template <class T>
T atomicOr(T* word, T bits) {
  return std::exchange(*word, *word | bits);
}
inline unsigned atomicAdd(unsigned* word, unsigned n) { return std::exchange(*word, *word + n); }
inline unsigned atomicExch(unsigned* word, unsigned value) { return std::exchange(*word, value); }
inline unsigned atomicInc(unsigned* word, unsigned last) {
  return std::exchange(*word, *word >= last ? 0 : *word + 1);
}

inline int __popc(unsigned word) { return __builtin_popcount(word); }
inline int __ffs(unsigned word) { return __builtin_ffs(static_cast<int>(word)); }

// An error is its own description.
using cudaError_t = const char*;
constexpr cudaError_t cudaSuccess = nullptr, cudaErrorInvalidConfiguration = "too many blocks";
inline const char* cudaGetErrorString(cudaError_t error) { return error; }

using cudaStream_t = void*;
enum cudaMemcpyKind { cudaMemcpyHostToDevice };
struct cudaFuncAttributes {};
struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  cudaStream_t stream;
};

template <class... Parameters, class... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                               Arguments... arguments) {
  return emulator::run_grid(config->gridDim.x, config->blockDim.x, [&] { kernel(arguments...); });
}

inline cudaError_t cudaFuncGetAttributes(cudaFuncAttributes*, void (*)()) { return cudaSuccess; }

inline cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind,
                                   cudaStream_t) {
  memcpy(to, from, bytes);
  return cudaSuccess;
}

inline cudaError_t cudaMemsetAsync(void* to, int byte, size_t bytes, cudaStream_t) {
  memset(to, byte, bytes);
  return cudaSuccess;
}
