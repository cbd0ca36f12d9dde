// cub::DeviceTopK by magnitude, for gpu_peers.py. It needs CCCL 3.2 or later.
#include <thrust/iterator/counting_iterator.h>
#include <thrust/iterator/transform_iterator.h>

#include <cub/device/device_topk.cuh>
#include <cuda/stream_ref>

struct Magnitude {
  __device__ float operator()(float value) const { return fabsf(value); }
};

// With no `workspace`, it only sets `bytes`.
extern "C" int top_k(void* workspace, size_t* bytes, const float* values, int count, int k,
                     float* magnitudes, int64_t* indices, cudaStream_t stream) {
  namespace wanted = cuda::execution;
  const auto any_order =
      wanted::require(wanted::determinism::not_guaranteed, wanted::output_ordering::unsorted);
  return cub::DeviceTopK::MaxPairs(workspace, *bytes,
                                   thrust::make_transform_iterator(values, Magnitude{}), magnitudes,
                                   thrust::counting_iterator<int64_t>(0), indices, count, k,
                                   cuda::std::execution::env{cuda::stream_ref{stream}, any_order});
}
