// Averages all peers' packed payloads, in rank order, in registers.
#include "cuda/rules.h"

namespace gradcomp::cuda {
namespace {

struct Unpacking {
  Bucket bucket;
  Numbering chunks;
  Packing packing;
  void* payloads;
  int peers;
  double divisor;
  int32_t* status;
};

template <class Real, Rule Kind>
__global__ void unpack_tiles(Unpacking job) {
  const Piece piece = piece_of(job.chunks);
  const Segment segment = job.bucket.segments[piece.segment];
  const Tile tile(piece.index, segment.size);
  if (tile.size <= 0) return;
  const RowFinder rows(segment, tile.place);
  const Real weight = Kind == Rule::vote ? 1 : static_cast<Real>(segment.scale / job.divisor);
  Patch<Real> total{};
  for (int peer = 0; peer < job.peers; ++peer) {
    const auto header = header_of<Real, Kind>(job.bucket, segment, job.packing, job.payloads, peer);
    const Real scale = header.scale_at(tile.begin);
    add_decoded(header, rows, tile.read(header.packed.tile(tile.begin), header.bits()), scale,
                weight, total);
  }
  if (Kind == Rule::vote) {
    const auto verdict = static_cast<Real>(segment.scale * job.peers / job.divisor);
    for_patch([&](int i) { total.at[i] = majority(total.at[i], verdict); });
  }
  write(job.bucket.dtype, segment.gradient, tile.place, total, job.status);
}

}  // namespace

void unpack_mean(const Bucket& bucket, Packing packing, void* payloads, int64_t peers,
                 double divisor, int32_t* status, const Stream& stream) {
  Unpacking job{{}, {}, packing, payloads, static_cast<int>(peers), divisor, status};
  Workspace workspace(bucket, job.bucket);
  workspace.cut(job.chunks, kChunk);
  workspace.commit(stream);
  with_real(bucket.dtype, [&](auto real) {
    using Real = decltype(real);
    with_rule(packing.rule, [&](auto rule) {
      launch(stream, unpack_tiles<Real, decltype(rule)::value>, job.chunks.total, job);
    });
  });
}

}  // namespace gradcomp::cuda
