// Exact top-k, fused with the momentum and residual update.
//
// The one dense pass also notes the largest magnitude in each group of 16 elements. The k-th
// largest of those maxima is a lower bound for the k-th largest element, which a radix search then
// finds, a digit in each launch. Every later pass reads only the groups whose maxima matter to it.
#include "common/sparse_payload.h"
#include "cuda/prologue.h"

namespace gradcomp::cuda {
namespace {

constexpr int kGroup = kPatch, kGroupsInChunk = kChunk / kGroup;
constexpr int kDigitBits = 11, kBins = 1 << kDigitBits;
// In the search a block has a span of groups, and each thread starts from a few of their maxima.
constexpr int kMaximaEach = 2 * kQuad, kGroupsInSpan = kThreads * kMaximaEach;
constexpr int kSpan = kGroupsInSpan * kGroup;

// The k-th largest key is `low` or more, and is the `needed`-th largest of those that are left.
struct Search {
  uint64_t low;
  unsigned needed, arrived;
  int64_t histogram;  // where its counts start, if it has several spans
};

template <class Real>
struct Selection {
  Bucket bucket;
  Numbering chunks, spans;
  Key<Real>* maxima;
  Search* searches;
  unsigned* histograms;
  uint64_t* tallies;  // for each span
};

template <class Real>
__global__ void accumulate_with_maxima(Selection<Real> job) {
  const Piece piece = piece_of(job.chunks);
  const Segment segment = job.bucket.segments[piece.segment];
  const Place place = Place::in_chunk(piece.index, segment.size);
  const Patch<Real> values = accumulate<Real>(job.bucket.dtype, segment, place);
  keep(segment, place, values);

  // Four lanes' quads make a group, and each of the lanes writes one of their four groups.
  Key<Real> largest[kQuad] = {}, mine = 0;
  for_patch([&](int i) { largest[i / kQuad] = larger(largest[i / kQuad], key_of(values.at[i])); });
#pragma unroll
  for (int j = 0; j < kQuad; ++j) {
    const Key<Real> of_group = across_lanes(largest[j], kQuad, Larger{});
    if (j == lane() % kQuad) mine = of_group;
  }
  const int group = warp() * kWarp + lane() % kQuad * (kWarp / kQuad) + lane() / kQuad;
  job.maxima[int64_t{blockIdx.x} * kGroupsInChunk + group] = mine;
}

template <class Real>
class Span {
 public:
  const Piece piece;
  const Segment segment;
  Patch<Key<Real>> maxima;  // this thread's, in the first kMaximaEach

  GRADCOMP_DEVICE Span(const Selection<Real>& job)
      : piece(piece_of(job.spans)), segment(job.bucket.segments[piece.segment]) {
    const int64_t first = int64_t{piece.index} * kGroupsInSpan + threadIdx.x * kMaximaEach;
    const int64_t end =
        smaller(first + kMaximaEach, divide_up(segment.size, kChunk) * kGroupsInChunk);
    maxima = load(job.maxima + job.chunks.firsts[piece.segment] * kGroupsInChunk,
                  Place::in_run(first, kQuad, end));
  }

  // Calls visit(first position, values) for the groups that reach `least`, a thread for each and in
  // order. All threads make every call; what lies past the segment or the last such group is zero.
  template <class Visit>
  GRADCOMP_DEVICE void for_groups_from(Key<Real> least, Visit visit) const {
    __shared__ uint16_t chosen[kGroupsInSpan];
    int count = 0;
#pragma unroll
    for (int i = 0; i < kMaximaEach; ++i) count += maxima.at[i] >= least;
    Scanned<int> counts = scan(count);
#pragma unroll
    for (int i = 0; i < kMaximaEach; ++i) {
      if (maxima.at[i] >= least)
        chosen[counts.before++] = static_cast<uint16_t>(threadIdx.x * kMaximaEach + i);
    }
    __syncthreads();
    for (int done = 0; done < counts.total; done += kThreads) {
      const int i = done + threadIdx.x;
      const int64_t first =
          i < counts.total ? int64_t{piece.index} * kSpan + chosen[i] * kGroup : segment.size;
      visit(first, load(static_cast<const Real*>(segment.new_residual),
                        Place::in_run(first, kQuad, segment.size)));
    }
  }
};

// Counts keys by their digit at `shift` above `low`, and moves `low` up to the digit that holds the
// k-th largest. Digit zero holds it if no other does, so it is neither counted nor read.
template <class Real>
__global__ void narrow_search(Selection<Real> job, int shift, unsigned bins, bool of_maxima) {
  __shared__ unsigned counts[kBins];
  const Span<Real> span(job);
  Search& search = job.searches[span.piece.segment];
  const auto low = static_cast<Key<Real>>(search.low);
  const unsigned needed = search.needed;
  for (int bin = threadIdx.x; bin < kBins; bin += kThreads) counts[bin] = 0;
  __syncthreads();

  const auto count = [&](Key<Real> key) {
    const Key<Real> digit = (key - low) >> shift;  // a key below `low` wraps round, out of range
    if (digit && digit < bins) atomicAdd(&counts[digit], 1u);
  };
  if (of_maxima) {
#pragma unroll
    for (int i = 0; i < kMaximaEach; ++i) count(span.maxima.at[i]);
  } else {
    span.for_groups_from(low + (Key<Real>{1} << shift), [&](int64_t, const Patch<Real>& values) {
      for_patch([&](int i) { count(key_of(values.at[i])); });
    });
  }
  __syncthreads();

  unsigned* const of_segment = span.piece.count > 1 ? job.histograms + search.histogram : nullptr;
  if (of_segment) {
    for (int bin = threadIdx.x; bin < kBins; bin += kThreads) {
      if (counts[bin]) atomicAdd(of_segment + bin, counts[bin]);
    }
    if (!arrives_last(&search.arrived, span.piece.count)) return;
  }

  constexpr int kBinsEach = kBins / kThreads;
  const int top = kBins - 1 - threadIdx.x * kBinsEach;
  unsigned mine[kBinsEach], sum = 0;
#pragma unroll
  for (int i = 0; i < kBinsEach; ++i)
    mine[i] = of_segment ? atomicExch(of_segment + top - i, 0u) : counts[top - i];
  if (threadIdx.x == kThreads - 1) mine[kBinsEach - 1] = needed;
#pragma unroll
  for (int i = 0; i < kBinsEach; ++i) sum += mine[i];
  unsigned above = scan(sum).before;
#pragma unroll
  for (int i = 0; i < kBinsEach; above += mine[i++]) {
    if (above >= needed || above + mine[i] < needed) continue;
    search.low = low + (static_cast<Key<Real>>(top - i) << shift);
    if (!of_maxima) search.needed = needed - above;
  }
}

// Keys above the k-th largest in the high half, and keys equal to it in the low. The zeros that pad
// a group may count as equal, but they come last, after all the ties that are needed.
template <class Real>
GRADCOMP_DEVICE uint64_t tally(const Patch<Real>& values, Key<Real> least) {
  unsigned above = 0, tied = 0;
  for_patch([&](int i) {
    above += key_of(values.at[i]) > least;
    tied += key_of(values.at[i]) == least;
  });
  return uint64_t{above} << 32 | tied;
}

template <class Real>
__global__ void tally_spans(Selection<Real> job) {
  const Span<Real> span(job);
  Search& search = job.searches[span.piece.segment];
  const auto least = static_cast<Key<Real>>(search.low);
  uint64_t sum = 0;
  if (span.piece.index + 1 < span.piece.count) {  // no span comes after the last
    span.for_groups_from(least,
                         [&](int64_t, const Patch<Real>& values) { sum += tally(values, least); });
  }
  sum = across_threads(sum, kThreads, Add{});
  if (threadIdx.x == 0) job.tallies[blockIdx.x] = sum;
  if (arrives_last(&search.arrived, span.piece.count)) {
    scan_counts(job.tallies + (blockIdx.x - span.piece.index), span.piece.count);
  }
}

template <class Real>
__global__ void take_largest(Selection<Real> job, void* payload, bool masking) {
  const Span<Real> span(job);
  const auto least = static_cast<Key<Real>>(job.searches[span.piece.segment].low);
  const unsigned ties = job.searches[span.piece.segment].needed;
  Entry* const entries = entries_of(job.bucket, span.segment, payload);
  uint64_t earlier = job.tallies[blockIdx.x];
  const bool has_ties_left = static_cast<unsigned>(earlier) < ties;
  span.for_groups_from(least + !has_ties_left, [&](int64_t first, const Patch<Real>& values) {
    const Scanned<uint64_t> tallies = scan(tally(values, least));
    const uint64_t before = earlier + tallies.before;
    earlier += tallies.total;
    unsigned tied = static_cast<unsigned>(before);
    Entry* next = entries + (before >> 32) + smaller(tied, ties);
    for_patch([&](int i) {
      const Key<Real> key = key_of(values.at[i]);
      if (key > least || (key == least && tied++ < ties)) {
        *next++ = take_entry(span.segment, first + i, values.at[i], masking);
      }
    });
  });
}

template <class Real>
void select_as(const Bucket& bucket, void* payload, bool masking, const Stream& stream) {
  std::vector<Search> searches;
  int64_t bins = 0;
  Selection<Real> job;
  Workspace workspace(bucket, job.bucket);
  workspace.cut(job.chunks, kChunk);
  workspace.number(job.spans, [&](const Segment& segment) {
    searches.push_back({0, static_cast<unsigned>(segment.keep), 0, bins});
    if (segment.size > kSpan) bins += kBins;
    return segment.keep ? divide_up(segment.size, kSpan) : 0;
  });
  workspace.send(job.searches, searches.data(), bucket.count);
  workspace.zeros(job.histograms, bins);
  workspace.room(job.maxima, job.chunks.total * kGroupsInChunk);
  workspace.room(job.tallies, job.spans.total);
  workspace.commit(stream);

  constexpr int kKeyBits = 8 * sizeof(Real) - 1;
  launch(stream, accumulate_with_maxima<Real>, job.chunks.total, job);
  launch(stream, narrow_search<Real>, job.spans.total, job, kKeyBits - kDigitBits, kBins, true);
  for (int left = kKeyBits; left > 0; left -= kDigitBits) {
    const int width = smaller(left, kDigitBits);
    launch(stream, narrow_search<Real>, job.spans.total, job, left - width, 1u << width, false);
  }
  launch(stream, tally_spans<Real>, job.spans.total, job);
  launch(stream, take_largest<Real>, job.spans.total, job, payload, masking);
}

}  // namespace

void select(const Bucket& bucket, void* payload, bool masking, const Stream& stream) {
  with_real(bucket.dtype,
            [&](auto real) { select_as<decltype(real)>(bucket, payload, masking, stream); });
}

}  // namespace gradcomp::cuda
