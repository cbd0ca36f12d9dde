// Rounds and packs a bucket, fused with the momentum and residual update. A rule that needs sums of
// rows or of the whole tensor reads its values twice.
#include "cuda/measure.h"
#include "cuda/prologue.h"
#include "cuda/rules.h"

namespace gradcomp::cuda {
namespace {

constexpr int kHeaderThreads = 512;

// Rows are measured in stretches, each by a run of lanes.
struct Stretches {
  static constexpr int kLongest = 4 * kTile;
  int in_row, lanes;
  int64_t count;

  GRADCOMP_INLINE Stretches(const Segment& segment)
      : in_row(static_cast<int>(divide_up(segment.row, kLongest))),
        lanes(lanes_for(divide_up(segment.row, kPatch), kWarp)),
        count(segment.rows * in_row) {}
};

struct Job {
  Bucket bucket;
  Packing packing;
  void* payload;
  Numbering chunks, measurers, stretches;
  Sums* sums;  // for each stretch
};

template <class Real, int Want>
__global__ void measure_stretches(Job job) {
  const Piece piece = piece_of(job.measurers);
  const Segment segment = job.bucket.segments[piece.segment];
  const Stretches cut(segment);
  const unsigned stretch = piece.index * (kThreads / cut.lanes) + threadIdx.x / cut.lanes;
  const int64_t row_begin = stretch / cut.in_row * segment.row;
  const int64_t begin = row_begin + int64_t{stretch % cut.in_row} * Stretches::kLongest;
  const int64_t end =
      smaller(smaller(begin + Stretches::kLongest, row_begin + segment.row), segment.size);
  const int member = threadIdx.x & (cut.lanes - 1);
  Measure<Real, Want> measure;
  for (int64_t at = begin + member * kQuad; at < end; at += cut.lanes * kPatch) {
    const Place place = Place::in_run(at, cut.lanes * kQuad, end);
    measure.add(accumulate<Real>(job.bucket.dtype, segment, place, NewMomentum::unwritten));
  }
  const Sums sums = measure.across(cut.lanes);
  if (member == 0 && stretch < cut.count)
    job.sums[job.stretches.firsts[piece.segment] + stretch] = sums;
}

struct Merge {
  GRADCOMP_DEVICE Sums operator()(Sums total, const Sums& part) const {
    merge(total, part);
    return total;
  }
};

// A block for each segment.
template <class Real, Rule Kind>
__global__ void __launch_bounds__(kHeaderThreads) write_headers(Job job) {
  const Segment segment = job.bucket.segments[blockIdx.x];
  if (segment.size == 0) return;
  const auto header = header_of<Real, Kind>(job.bucket, segment, job.packing, job.payload);
  uint32_t* const flags = header.packed.live_rows();
  for (int i = threadIdx.x; i < header.live_words(); i += kHeaderThreads) flags[i] = 0;

  Sums total{};
  int live = 0;
  if constexpr (Header<Real, Kind>::kOfRows != kNothing) {
    __syncthreads();
    const Sums* const sums = job.sums + job.stretches.firsts[blockIdx.x];
    const int in_row = Stretches(segment).in_row, threads = lanes_for(in_row / 4, kHeaderThreads);
    const int member = threadIdx.x & (threads - 1);
    double squares = 0;
    if constexpr (Kind == Rule::gaussian) {
      for (int64_t i = threadIdx.x; i < segment.rows * in_row; i += kHeaderThreads)
        squares += sums[i].squares;
      squares = across_threads(squares, kHeaderThreads, Add{});
    }
    for (int64_t first = 0; first < segment.rows; first += kHeaderThreads / threads) {
      const int64_t row = first + threadIdx.x / threads;
      Sums of_row{};
      for (int i = member; i < in_row && row < segment.rows; i += threads)
        merge(of_row, sums[row * in_row + i]);
      of_row = across_threads(of_row, threads, Merge{});
      if (member || row >= segment.rows) continue;
      merge(total, of_row);
      if (header.note_row(row, of_row, squares)) atomicOr(flags + row / 32, 1u << row % 32), ++live;
    }
    total = across_threads(total, kHeaderThreads, Merge{});
    if (header.live_words()) live = across_threads(live, kHeaderThreads, Add{});
  }
  if (threadIdx.x == 0) header.note_total(total, live);
}

// A vote needs no sums, so its rows are marked as its tiles go by.
template <class Real>
GRADCOMP_DEVICE void mark_live_rows(uint32_t* flags, const RowFinder& rows,
                                    const Patch<Real>& values) {
  const int word = rows.row(0) / 32;
  uint64_t bits = 0;
  for_patch([&](int i) { bits |= uint64_t{values.at[i] != 0} << (rows.row(i) - 32 * word); });
  const int last = __shfl_sync(kAllLanes, rows.row(kPatch - 1) / 32, kWarp - 1);
  for (int each = __shfl_sync(kAllLanes, word, 0); each <= last; ++each) {
    const auto mine = static_cast<uint32_t>(each == word       ? bits
                                            : each == word + 1 ? bits >> 32
                                                               : 0);
    const uint32_t all = across_lanes(mine, kWarp, [](uint32_t a, uint32_t b) { return a | b; });
    if (lane() == 0) set_flags(flags + each, all);
  }
}

template <class Real, Rule Kind>
__global__ void pack_tiles(Job job, uint64_t key) {
  using Rules = Header<Real, Kind>;
  __shared__ uint32_t words[kThreads / kWarp][kMostTileWords];
  const Piece piece = piece_of(job.chunks);
  const Segment segment = job.bucket.segments[piece.segment];
  const Tile tile(piece.index, segment.size);
  if (tile.size <= 0) return;
  const Rules header = header_of<Real, Kind>(job.bucket, segment, job.packing, job.payload);
  const RowFinder rows(segment, tile.place);

  Patch<Real> values = accumulate<Real>(job.bucket.dtype, segment, tile.place);
  Measure<Real, Rules::kOfTiles> measure;
  measure.add(values);
  const Sums sums = measure.across(kWarp);
  const Real scale = header.scale_for(sums);
  if (lane() == 0) header.note_tile(tile.begin, sums, scale);
  if (Kind == Rule::vote) mark_live_rows(header.packed.live_rows(), rows, values);

  const Patch<int32_t> codes = encode(header, tile.place, values, scale, key);
  tile.write(codes, header.bits(), words[warp()], header.packed.tile(tile.begin));
  if (segment.new_residual) {
    add_decoded(header, rows, codes, scale, Real{-1}, values);
    keep(segment, tile.place, values);
  }
  if (Rules::kHalves && tile.begin + tile.size == segment.size) {
    uint32_t* const padding =
        header.packed.after_scales(Rules::kScalesTiles ? tile.begin / kTile + 1 : 0);
    if (padding + lane() < header.packed.tile(0) + segment.keep / 4) padding[lane()] = 0;
  }
}

template <class Real, Rule Kind>
void pack_as(const Bucket& bucket, Packing packing, uint64_t key, void* payload,
             const Stream& stream) {
  using Rules = Header<Real, Kind>;
  Job job{{}, packing, payload, {}, {}, {}, nullptr};
  Workspace workspace(bucket, job.bucket);
  workspace.cut(job.chunks, kChunk);
  if (Rules::kOfRows != kNothing) {
    workspace.number(job.stretches, [](Stretches cut) { return cut.count; });
    workspace.number(job.measurers,
                     [](Stretches cut) { return divide_up(cut.count, kThreads / cut.lanes); });
    workspace.room(job.sums, job.stretches.total);
  }
  workspace.commit(stream);
  if constexpr (Rules::kOfRows != kNothing) {
    launch(stream, measure_stretches<Real, Rules::kOfRows>, job.measurers.total, job);
  }
  if constexpr (!Rules::kHalves && !Rules::kScalesTiles) {
    launch<kHeaderThreads>(stream, write_headers<Real, Kind>, bucket.count, job);
  }
  launch(stream, pack_tiles<Real, Kind>, job.chunks.total, job, key);
}

}  // namespace

void pack(const Bucket& bucket, Packing packing, uint64_t key, void* payload,
          const Stream& stream) {
  with_real(bucket.dtype, [&](auto real) {
    using Real = decltype(real);
    with_rule(packing.rule, [&](auto rule) {
      pack_as<Real, decltype(rule)::value>(bucket, packing, key, payload, stream);
    });
  });
}

}  // namespace gradcomp::cuda
