// Entries to their compact form and back, and into the tensors that they index.
#include "common/index_list.h"
#include "common/sparse_payload.h"
#include "cuda/block.h"

namespace gradcomp::cuda {
namespace {

struct Lists {
  Bucket bucket;
  Numbering blocks;
  int32_t* entries;
  int width;
  void* payloads;
};

// A thread for each word of the payload.
__global__ void write_lists(Lists job) {
  const Piece piece = piece_of(job.blocks);
  const IndexList list(job.bucket, job.bucket.segments[piece.segment], job.entries, job.width,
                       job.payloads);
  const int64_t at = int64_t{piece.index} * kThreads + threadIdx.x;
  if (at >= list.end - list.values) return;
  uint32_t* const place = list.values + at;
  uint32_t word = 0;
  if (place < list.lows) {
    word = list.value(at);
  } else if (place < list.highs) {
    const int64_t first = 32 * (place - list.lows);
    for (int64_t i = first / list.low_bits; i < list.count && i * list.low_bits < first + 32; ++i) {
      const int64_t shift = i * list.low_bits - first;
      word |= shift < 0 ? list.low(i) >> -shift : list.low(i) << shift;
    }
  } else {
    const int64_t first = 32 * (place - list.highs);
    int i = count_below(list.count, first, [&](int entry) { return list.mark(entry); });
    for (; i < list.count && list.mark(i) < first + 32; ++i) word |= 1u << (list.mark(i) & 31);
  }
  *place = word;
}

// A block for each list.
__global__ void read_lists(Lists job) {
  const IndexList list(job.bucket, job.bucket.segments[blockIdx.x % job.bucket.count], job.entries,
                       job.width, job.payloads, blockIdx.x / job.bucket.count);
  const int64_t words = list.end - list.highs;
  uint64_t marks = 0;
  for (int64_t at = threadIdx.x; at < words; at += kThreads) marks += __popc(list.highs[at]);
  const bool is_whole = across_threads(marks, kThreads, Add{}) == uint64_t(list.count);
  for (int i = threadIdx.x; i < list.count; i += kThreads) {
    if (list.width == 2) list.value(i) = list.values[i];
    if (!is_whole) list.index(i) = -1;
  }
  for (int64_t first = 0, done = 0; is_whole && first < words; first += kThreads) {
    const int64_t at = first + threadIdx.x;
    uint32_t word = at < words ? list.highs[at] : 0;
    const Scanned<int> counts = scan<int>(__popc(word));
    for (int64_t i = done + counts.before; word; word &= word - 1, ++i) {
      list.index(i) = list.read(i, 32 * at + __ffs(word) - 1);
    }
    done += counts.total;
  }
}

template <class Real>
__global__ void add_each(Lists job) {
  const Piece piece = piece_of(job.blocks);
  const Segment& segment = job.bucket.segments[piece.segment];
  const int i = piece.index * kThreads + threadIdx.x;
  if (i < segment.keep) add_entry<Real>(segment, entries_of(job.bucket, segment, job.payloads)[i]);
}

// Sends the table, with a thread for each of a segment's `things`.
void prepare(Lists& job, const Bucket& bucket, int64_t Segment::* things, const Stream& stream) {
  Workspace workspace(bucket, job.bucket);
  workspace.number(job.blocks,
                   [=](const Segment& segment) { return divide_up(segment.*things, kThreads); });
  workspace.commit(stream);
}

}  // namespace

void pack_indices(const Bucket& bucket, int32_t* entries, int width, void* payload,
                  const Stream& stream) {
  Lists job{{}, {}, entries, width, payload};
  prepare(job, bucket, &Segment::words, stream);
  launch(stream, write_lists, job.blocks.total, job);
}

void unpack_indices(const Bucket& bucket, void* payloads, int64_t peers, int32_t* entries,
                    int width, const Stream& stream) {
  Lists job{{}, {}, entries, width, payloads};
  prepare(job, bucket, &Segment::words, stream);
  launch(stream, read_lists, peers * bucket.count, job);
}

void add_entries(const Bucket& bucket, void* payload, const Stream& stream) {
  Lists job{{}, {}, nullptr, 2, payload};
  prepare(job, bucket, &Segment::keep, stream);
  with_real(bucket.dtype,
            [&](auto real) { launch(stream, add_each<decltype(real)>, job.blocks.total, job); });
}

}  // namespace gradcomp::cuda
