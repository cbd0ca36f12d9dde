// Moves a bucket into and out of one flat buffer of the gradients' own type, for a dense allreduce.
#include "cpu/kernels.h"
#include "cpu/parallel.h"
#include "cpu/prologue.h"

namespace gradcomp::GRADCOMP_ISA {

void flatten(const Bucket& bucket, void* flat, bool masking, int threads) {
  with_format(bucket.dtype, [&](auto format) {
    using Format = decltype(format);
    using Real = typename Format::Real;
    for_chunks(bucket, threads, [&](const Segment& segment, Chunk chunk) {
      const Prologue<Format> prologue(segment, is_streamed(bucket));
      const Real scale = static_cast<Real>(segment.scale);
      auto* output = static_cast<typename Format::Stored*>(flat) + segment.offset;
      for_vectors<kLanes<Real>>(chunk.begin, chunk.end, [&](int64_t at, int count) {
        store(output + at, Format::narrow(prologue.accumulate(at, count, masking) * scale), count);
        prologue.keep(at, Vec<Real>{}, count);
      });
    });
  });
}

void unflatten(const Bucket& bucket, const void* flat, double divisor, int32_t* status,
               int threads) {
  with_format(bucket.dtype, [&](auto format) {
    using Format = decltype(format);
    using Real = typename Format::Real;
    for_chunks(bucket, threads, [&](const Segment& segment, Chunk chunk) {
      const auto* input = static_cast<const typename Format::Stored*>(flat) + segment.offset;
      const Real by = static_cast<Real>(divisor);
      Writer<Format> output(segment.gradient, is_streamed(bucket));
      for_vectors<kLanes<Real>>(chunk.begin, chunk.end, [&](int64_t at, int count) {
        output.write(at, read<Format>(input, at, count) / by, count);
      });
      output.report(status);
    });
  });
}

}  // namespace gradcomp::GRADCOMP_ISA
