// Several weighted sums of a bucket's tensors. A thread reads back only what it wrote itself.
#include "cuda/patch.h"

namespace gradcomp::cuda {
namespace {

struct Sums {
  Bucket bucket;
  Numbering blocks;
  const Term* terms;
  void* const* addresses;
  int operands;
};

template <class Real>
__global__ void combine_chunks(Sums job) {
  const Piece piece = piece_of(job.blocks);
  const Place place = Place::in_chunk(piece.index, job.bucket.segments[piece.segment].size);
  Patch<Real> sums{};
  for (int operand = 0; operand < job.operands; ++operand) {
    const Term term = job.terms[operand];
    void* data = job.addresses[int64_t{piece.segment} * job.operands + operand];
    const DType dtype = term.is_wide ? DType::float32 : job.bucket.dtype;  // unless Real is double
    if (term.is_output) {
      write(dtype, data, place, sums, nullptr);
      sums = Patch<Real>{};
    } else {
      const Patch<Real> values = read<Real>(dtype, data, place);
      for_patch([&](int i) { sums.at[i] += values.at[i] * static_cast<Real>(term.weight); });
    }
  }
}

}  // namespace

void combine(const Bucket& bucket, const Term* terms, int operands, void* const* addresses,
             const Stream& stream) {
  Sums job;
  job.operands = operands;
  Workspace workspace(bucket, job.bucket);
  workspace.cut(job.blocks, kChunk);
  workspace.send<const Term>(job.terms, terms, operands);
  workspace.send<void* const>(job.addresses, addresses, bucket.count * operands);
  workspace.commit(stream);
  with_real(bucket.dtype, [&](auto real) {
    launch(stream, combine_chunks<decltype(real)>, job.blocks.total, job);
  });
}

}  // namespace gradcomp::cuda
