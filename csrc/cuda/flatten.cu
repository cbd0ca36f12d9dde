// Moves a bucket into and out of one flat buffer of the gradients' own type, for a dense allreduce.
#include "cuda/prologue.h"

namespace gradcomp::cuda {
namespace {

struct Chunks {
  Bucket bucket;
  Numbering blocks;
};

Chunks cut_into_chunks(const Bucket& bucket, const Stream& stream) {
  Chunks job;
  Workspace workspace(bucket, job.bucket);
  workspace.cut(job.blocks, kChunk);
  workspace.commit(stream);
  return job;
}

GRADCOMP_DEVICE Place in_flat(Place place, const Segment& segment) {
  place.first += segment.offset;
  return place;
}

template <class Real>
__global__ void flatten_chunks(Chunks job, void* flat, NewMomentum momentum) {
  const Piece piece = piece_of(job.blocks);
  const Segment segment = job.bucket.segments[piece.segment];
  const Place place = Place::in_chunk(piece.index, segment.size);
  Patch<Real> values = accumulate<Real>(job.bucket.dtype, segment, place, momentum);
  for_patch([&](int i) { values.at[i] *= static_cast<Real>(segment.scale); });
  write(job.bucket.dtype, flat, in_flat(place, segment), values, nullptr);
  keep(segment, place, Patch<Real>{});
}

template <class Real>
__global__ void unflatten_chunks(Chunks job, const void* flat, Real divisor, int32_t* status) {
  const Piece piece = piece_of(job.blocks);
  const Segment segment = job.bucket.segments[piece.segment];
  const Place place = Place::in_chunk(piece.index, segment.size);
  Patch<Real> values = read<Real>(job.bucket.dtype, flat, in_flat(place, segment));
  for_patch([&](int i) { values.at[i] /= divisor; });
  write(job.bucket.dtype, segment.gradient, place, values, status);
}

}  // namespace

void flatten(const Bucket& bucket, void* flat, bool masking, const Stream& stream) {
  const Chunks job = cut_into_chunks(bucket, stream);
  with_real(bucket.dtype, [&](auto real) {
    launch(stream, flatten_chunks<decltype(real)>, job.blocks.total, job, flat,
           masking ? NewMomentum::zeroed : NewMomentum::kept);
  });
}

void unflatten(const Bucket& bucket, const void* flat, double divisor, int32_t* status,
               const Stream& stream) {
  const Chunks job = cut_into_chunks(bucket, stream);
  with_real(bucket.dtype, [&](auto real) {
    using Real = decltype(real);
    launch(stream, unflatten_chunks<Real>, job.blocks.total, job, flat, static_cast<Real>(divisor),
           status);
  });
}

}  // namespace gradcomp::cuda
