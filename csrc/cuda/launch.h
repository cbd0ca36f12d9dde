// The host's side of a call: its workspace, the cut of a bucket into blocks, and the launches.
#pragma once

#include <cuda_runtime.h>

#include <vector>

#include "cuda/kernels.h"

namespace gradcomp::cuda {

constexpr int kThreads = 256;

// Throws unless `result` is success.
void check(cudaError_t result);

template <int Threads = kThreads, class... Parameters, class... Arguments>
void launch(const Stream& stream, void (*kernel)(Parameters...), int64_t blocks,
            Arguments... arguments) {
  if (blocks == 0) return;
  if (blocks > INT32_MAX) check(cudaErrorInvalidConfiguration);
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(static_cast<unsigned>(blocks));
  config.blockDim = dim3(Threads);
  config.stream = static_cast<cudaStream_t>(stream.handle);
  check(cudaLaunchKernelEx(&config, kernel, arguments...));
}

// Calls body(a value of the type in which gradients of `dtype` are worked on).
template <class Body>
void with_real(DType dtype, Body body) {
  dtype == DType::float64 ? body(double{}) : body(float{});
}

// Things that belong to segments, such as blocks, numbered segment after segment.
struct Numbering {
  const int64_t* firsts;  // on the device: for each segment, and then the total
  int64_t total;
  int segments;
};

// All that one call needs on the device, in one allocation and one transfer. The pointers that it
// is shown are set by `commit`.
class Workspace {
 public:
  // Also sends the segments, and points `on_device` at them.
  Workspace(const Bucket& bucket, Bucket& on_device) : bucket_(&bucket) {
    on_device = bucket;
    send<const Segment>(on_device.segments, bucket.segments, bucket.count);
  }
  Workspace() = default;

  template <class T>
  void send(T*& pointer, const T* values, int64_t count) {
    const size_t offset = note(&pointer, sent_, count * sizeof(T));
    staged_.resize(sent_.bytes);
    if (count) memcpy(staged_.data() + offset, values, count * sizeof(T));
  }

  template <class T>
  void zeros(T*& pointer, int64_t count) {
    const size_t bytes = count * sizeof(T);
    note(&pointer, bytes <= kMostZerosSent ? sent_ : zeroed_, bytes);
    staged_.resize(sent_.bytes);
  }

  template <class T>
  void room(T*& pointer, int64_t count) {
    note(&pointer, bare_, count * sizeof(T));
  }

  // Gives each segment count_of(segment) numbers.
  template <class CountOf>
  void number(Numbering& numbering, CountOf count_of) {
    std::vector<int64_t> firsts(bucket_->count + 1);
    for (int64_t i = 0; i < bucket_->count; ++i) {
      firsts[i + 1] = firsts[i] + count_of(bucket_->segments[i]);
    }
    numbering.total = firsts.back();
    numbering.segments = static_cast<int>(bucket_->count);
    send<const int64_t>(numbering.firsts, firsts.data(), firsts.size());
  }

  // One block for every `step` elements.
  void cut(Numbering& blocks, int64_t step) {
    number(blocks, [=](const Segment& segment) { return divide_up(segment.size, step); });
  }

  void commit(const Stream& stream);

 private:
  static constexpr size_t kMostZerosSent = 4096;  // beyond this, a call to clear them is quicker

  struct Region {
    size_t bytes = 0;
    std::vector<std::pair<void*, size_t>> pointers;  // where each is kept, and its offset
  };

  static size_t note(void* pointer, Region& region, size_t bytes);

  const Bucket* bucket_ = nullptr;
  Region sent_, zeroed_, bare_;
  std::vector<char> staged_;
};

}  // namespace gradcomp::cuda
