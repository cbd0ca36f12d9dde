// Several weighted sums of a bucket's tensors, in one pass over memory.
#include "cpu/formats.h"
#include "cpu/kernels.h"
#include "cpu/parallel.h"

namespace gradcomp::GRADCOMP_ISA {
namespace {

// A run is short enough for its sums to stay in registers, and for all operands to stream at once.
constexpr int kRun = 8;

// Works on `Vectors` vectors of `count` elements each.
template <class Format, int Vectors, class Real = typename Format::Real>
GRADCOMP_INLINE void combine_run(const Term* terms, int operands, void* const* addresses,
                                 int64_t at, int count) {
  constexpr int lanes = kLanes<Real>;
  Vec<Real> sums[Vectors] = {};
  for (int i = 0; i < operands; ++i) {
    const auto apply = [&](auto format) GRADCOMP_LAMBDA {
      using Own = decltype(format);
      auto* data = static_cast<typename Own::Stored*>(addresses[i]) + at;
      const Real weight = static_cast<Real>(terms[i].weight);
      if (terms[i].is_output) {
#pragma GCC unroll 8
        for (int v = 0; v < Vectors; ++v) {
          store(data + v * lanes, Own::narrow(sums[v]), count);
          sums[v] = Vec<Real>{};
        }
      } else {
#pragma GCC unroll 8
        for (int v = 0; v < Vectors; ++v) sums[v] += read<Own>(data, v * lanes, count) * weight;
      }
    };
    terms[i].is_wide ? apply(NativeFormat<Real>{}) : apply(Format{});
  }
}

}  // namespace

void combine(const Bucket& bucket, const Term* terms, int operands, void* const* addresses,
             int threads) {
  with_format(bucket.dtype, [&](auto format) {
    using Format = decltype(format);
    constexpr int lanes = kLanes<typename Format::Real>;
    for_chunks(bucket, threads, [&](const Segment&, Chunk chunk) {
      void* const* own = addresses + chunk.segment * operands;
      int64_t at = chunk.begin;
      for (; at + kRun * lanes <= chunk.end; at += kRun * lanes) {
        combine_run<Format, kRun>(terms, operands, own, at, lanes);
      }
      for_vectors<lanes>(at, chunk.end, [&](int64_t rest, int count) {
        combine_run<Format, 1>(terms, operands, own, rest, count);
      });
    });
  });
}

}  // namespace gradcomp::GRADCOMP_ISA
