// Averages all peers' sparse payloads. A block sums a chunk's entries in shared memory, in rank
// order, so each element of the output is written once and never read.
#include "common/sparse_payload.h"
#include "cuda/patch.h"

namespace gradcomp::cuda {
namespace {

constexpr int kPeersAtOnce = 4;

struct Scattering {
  Bucket bucket;
  Numbering checks, chunks;
  void* payloads;
  int peers;
  int* starts;
  int32_t* status;

  // For each peer, its first entry in a chunk. A segment has one more of these than chunks.
  GRADCOMP_DEVICE int* starts_of(int segment, int64_t chunk) const {
    return starts + (chunks.firsts[segment] + segment + chunk) * peers;
  }
};

GRADCOMP_INLINE int64_t checks_for_a_peer(const Segment& segment) {
  return divide_up(larger(segment.keep, divide_up(segment.size, kChunk) + 1), kThreads);
}

__global__ void check_entries(Scattering job) {
  const Piece piece = piece_of(job.checks);
  const Segment segment = job.bucket.segments[piece.segment];
  const int peer = piece.index % job.peers, keep = static_cast<int>(segment.keep);
  const int i = piece.index / job.peers * kThreads + threadIdx.x;
  const Entry* entries = entries_of(job.bucket, segment, job.payloads, peer);
  if (i < keep &&
      (entries[i].index >= segment.size || entries[i].index <= (i ? entries[i - 1].index : -1))) {
    set_flags<int32_t>(job.status, kDamaged);
  }
  if (i <= divide_up(segment.size, kChunk)) {
    job.starts_of(piece.segment, i)[peer] =
        count_below(keep, int64_t{i} * kChunk, [&](int at) { return entries[at].index; });
  }
}

template <class Real>
__global__ void scatter_chunks(Scattering job, Real divisor) {
  __shared__ Quad<Real> quads[kChunk / kQuad];
  if (*job.status & kDamaged) return;
  const Piece piece = piece_of(job.chunks);
  const Segment segment = job.bucket.segments[piece.segment];
  const Real scale = static_cast<Real>(segment.scale);
  const int* starts = job.starts_of(piece.segment, piece.index);
  Real* const sums = quads[0].at;
  const Place mine = Place::in_chunk(0, kChunk);
  store(sums, mine, Patch<Real>{});
  __syncthreads();

  for (int first = 0; first < job.peers; first += kPeersAtOnce) {
    // Several peers' first entries are fetched together, since they are often all that there is.
    const Entry *next[kPeersAtOnce] = {}, *end[kPeersAtOnce] = {};
    Entry entry[kPeersAtOnce] = {};
#pragma unroll
    for (int p = 0; p < kPeersAtOnce; ++p) {
      if (first + p >= job.peers) continue;
      const Entry* entries = entries_of(job.bucket, segment, job.payloads, first + p);
      next[p] = entries + starts[first + p] + threadIdx.x;
      end[p] = entries + starts[job.peers + first + p];
    }
#pragma unroll
    for (int p = 0; p < kPeersAtOnce; ++p) {
      if (next[p] < end[p]) entry[p] = *next[p];
    }
#pragma unroll
    for (int p = 0; p < kPeersAtOnce; ++p) {
      if (first + p >= job.peers) continue;
      while (next[p] < end[p]) {
        sums[entry[p].index % unsigned{kChunk}] += entry[p].value / divisor * scale;
        if ((next[p] += kThreads) < end[p]) entry[p] = *next[p];
      }
      __syncthreads();
    }
  }
  const Place place = Place::in_chunk(piece.index, segment.size);
  Patch<Real> total = load(sums, mine);
  if (segment.residual) {
    const Patch<Real> base = load(static_cast<const Real*>(segment.residual), place);
    for_patch(
        [&](int i) { total.at[i] += scaled_base(base.at[i], static_cast<Real>(segment.gain)); });
  }
  write(job.bucket.dtype, segment.gradient, place, total, job.status);
}

}  // namespace

void scatter_mean(const Bucket& bucket, void* payloads, int64_t peers, double divisor,
                  int32_t* status, const Stream& stream) {
  Scattering job{{}, {}, {}, payloads, static_cast<int>(peers), nullptr, status};
  Workspace workspace(bucket, job.bucket);
  workspace.number(job.checks,
                   [=](const Segment& segment) { return peers * checks_for_a_peer(segment); });
  workspace.cut(job.chunks, kChunk);
  workspace.room(job.starts, (job.chunks.total + bucket.count) * peers);
  workspace.commit(stream);
  launch(stream, check_entries, job.checks.total, job);
  with_real(bucket.dtype, [&](auto real) {
    using Real = decltype(real);
    launch(stream, scatter_chunks<Real>, job.chunks.total, job, static_cast<Real>(divisor));
  });
}

}  // namespace gradcomp::cuda
