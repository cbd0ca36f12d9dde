// Averages all peers' sparse payloads. Entries are summed in a tile that stays in the cache, in
// rank order, so each element of the output is written once and never read.
#include "common/sparse_payload.h"
#include "cpu/formats.h"
#include "cpu/kernels.h"
#include "cpu/parallel.h"

namespace gradcomp::GRADCOMP_ISA {
namespace {

constexpr int64_t kSumBytes = 32 << 10;

bool is_well_formed(const Entry* entries, const Segment& segment) {
  if (segment.keep == 0) return true;
  int32_t disorder = 0;
  for (int64_t i = 1; i < segment.keep; ++i) disorder |= entries[i].index <= entries[i - 1].index;
  return !disorder && entries[0].index >= 0 && entries[segment.keep - 1].index < segment.size;
}

template <class Format, class Real = typename Format::Real>
void scatter_chunk(const Bucket& bucket, const Segment& segment, Chunk chunk, void* payloads,
                   int64_t peers, Real divisor, int32_t* status) {
  Buffer<int64_t> cursors(peers);
  for (int64_t peer = 0; peer < peers; ++peer) {
    const Entry* entries = entries_of(bucket, segment, payloads, peer);
    const auto index_at = [=](int i) { return entries[i].index; };
    cursors[peer] =
        chunk.begin ? count_below(static_cast<int>(segment.keep), chunk.begin, index_at) : 0;
  }

  constexpr int64_t kSums = kSumBytes / sizeof(Real);
  alignas(kVectorBytes) Real tile[kSums];
  std::memset(tile, 0, smaller(kSums, chunk.end - chunk.begin) * sizeof(Real));
  const Real scale = static_cast<Real>(segment.scale);
  const Real gain = static_cast<Real>(segment.gain);
  const Real* const base = static_cast<const Real*>(segment.residual);
  const int64_t keep = segment.keep;
  Writer<Format> output(segment.gradient, is_streamed(bucket));
  for (int64_t begin = chunk.begin; begin < chunk.end; begin += kSums) {
    const int64_t end = smaller(begin + kSums, chunk.end);
    for (int64_t peer = 0; peer < peers; ++peer) {
      const Entry* entries = entries_of(bucket, segment, payloads, peer);
      int64_t i = cursors[peer];
      for (; i < keep && entries[i].index < end; ++i) {
        tile[entries[i].index - begin] += entries[i].value / divisor * scale;
      }
      cursors[peer] = i;
    }
    for_vectors<kLanes<Real>>(0, end - begin, [&](int64_t at, int count) {
      const Vec<Real> sum = load(tile + at, count);
      output.write(begin + at, base ? sum + scaled_base(load(base + begin + at, count), gain) : sum,
                   count);
      store(tile + at, Vec<Real>{});
    });
  }
  output.report(status);
}

}  // namespace

void scatter_mean(const Bucket& bucket, void* payloads, int64_t peers, double divisor,
                  int32_t* status, int threads) {
  for (int64_t peer = 0; peer < peers; ++peer) {
    for (int64_t number = 0; number < bucket.count; ++number) {
      const Segment& segment = bucket.segments[number];
      if (!is_well_formed(entries_of(bucket, segment, payloads, peer), segment)) {
        *status |= kDamaged;
        return;
      }
    }
  }
  with_format(bucket.dtype, [&](auto format) {
    using Format = decltype(format);
    for_chunks(bucket, threads, [&](const Segment& segment, Chunk chunk) {
      scatter_chunk<Format>(bucket, segment, chunk, payloads, peers,
                            static_cast<typename Format::Real>(divisor), status);
    });
  });
}

}  // namespace gradcomp::GRADCOMP_ISA
