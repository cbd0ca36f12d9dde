// Random-k, fused with the momentum and residual update.
#include "common/random.h"
#include "common/sparse_payload.h"
#include "cuda/prologue.h"

namespace gradcomp::cuda {
namespace {

struct Sampling {
  Bucket bucket;
  Numbering chunks, takers;
  const Strata* strata;
  int32_t* overflowed;  // for each segment
};

template <class Real>
__global__ void accumulate_chunks(Sampling job) {
  const Piece piece = piece_of(job.chunks);
  const Segment segment = job.bucket.segments[piece.segment];
  const Place place = Place::in_chunk(piece.index, segment.size);
  const DType state = sizeof(Real) == 4 ? DType::float32 : DType::float64;
  write(state, segment.new_residual, place, accumulate<Real>(job.bucket.dtype, segment, place),
        job.overflowed + piece.segment);
}

template <class Real>
__global__ void take_sampled(Sampling job, void* payload) {
  const Piece piece = piece_of(job.takers);
  const Segment segment = job.bucket.segments[piece.segment];
  const int i = piece.index * kThreads + threadIdx.x;
  if (i >= segment.keep) return;
  const int64_t position = job.strata[piece.segment].position(i);
  Entry entry = take_entry<Real>(segment, position,
                                 static_cast<Real*>(segment.new_residual)[position], false);
  if (i == 0 && job.overflowed[piece.segment]) entry.value = __builtin_nanf("");
  entries_of(job.bucket, segment, payload)[i] = entry;
}

}  // namespace

void sample(const Bucket& bucket, void* payload, uint64_t key, const Stream& stream) {
  std::vector<Strata> strata;
  for (const Segment* segment = bucket.segments; segment < bucket.segments + bucket.count;
       ++segment) {
    strata.emplace_back(random_key(key, segment->key), segment->keep, segment->size);
  }
  Sampling job;
  Workspace workspace(bucket, job.bucket);
  workspace.cut(job.chunks, kChunk);
  workspace.number(job.takers,
                   [](const Segment& segment) { return divide_up(segment.keep, kThreads); });
  workspace.send<const Strata>(job.strata, strata.data(), bucket.count);
  workspace.zeros(job.overflowed, bucket.count);
  workspace.commit(stream);
  with_real(bucket.dtype, [&](auto real) {
    launch(stream, accumulate_chunks<decltype(real)>, job.chunks.total, job);
    launch(stream, take_sampled<decltype(real)>, job.takers.total, job, payload);
  });
}

}  // namespace gradcomp::cuda
