// Each segment's sum of squares in float64.
#include "cuda/patch.h"

namespace gradcomp::cuda {
namespace {

constexpr int kChunksInBlock = 8;

struct Summing {
  Bucket bucket;
  Numbering blocks;
  double* of_blocks;
  unsigned* arrived;
};

template <class Real>
__global__ void sum_blocks(Summing job, double* sums) {
  const Piece piece = piece_of(job.blocks);
  const Segment segment = job.bucket.segments[piece.segment];
  double sum = 0;
  for (int chunk = 0; chunk < kChunksInBlock; ++chunk) {
    const Place place = Place::in_chunk(piece.index * kChunksInBlock + chunk, segment.size);
    const Patch<Real> values = read<Real>(job.bucket.dtype, segment.gradient, place);
    for_patch([&](int i) { sum += double{values.at[i]} * double{values.at[i]}; });
  }
  sum = across_threads(sum, kThreads, Add{});
  if (threadIdx.x == 0) job.of_blocks[blockIdx.x] = sum;

  if (!arrives_last(job.arrived + piece.segment, piece.count)) return;
  const double* of_segment = job.of_blocks + (blockIdx.x - piece.index);
  sum = 0;
  for (int i = threadIdx.x; i < piece.count; i += kThreads) sum += reread(of_segment + i);
  sum = across_threads(sum, kThreads, Add{});
  if (threadIdx.x == 0) sums[piece.segment] = sum;
}

}  // namespace

void sum_squares(const Bucket& bucket, double* sums, const Stream& stream) {
  Summing job;
  Workspace workspace(bucket, job.bucket);
  workspace.number(job.blocks, [](const Segment& segment) {
    return larger<int64_t>(1, divide_up(segment.size, kChunksInBlock * kChunk));
  });
  workspace.room(job.of_blocks, job.blocks.total);
  workspace.zeros(job.arrived, bucket.count);
  workspace.commit(stream);
  with_real(bucket.dtype, [&](auto real) {
    launch(stream, sum_blocks<decltype(real)>, job.blocks.total, job, sums);
  });
}

}  // namespace gradcomp::cuda
