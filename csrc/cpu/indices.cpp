// Entries to their compact form and back, and into the tensors that they index.
#include "common/index_list.h"
#include "common/sparse_payload.h"
#include "cpu/formats.h"
#include "cpu/kernels.h"
#include "cpu/parallel.h"

namespace gradcomp::GRADCOMP_ISA {
namespace {

// Each store is made whether or not its word is complete, which saves a branch.
void write_list(const IndexList list) {
  for (int i = 0; list.width == 2 && i < list.count; ++i) list.values[i] = list.value(i);
  uint32_t* next = list.lows;
  uint64_t held = 0;
  for (int i = 0, used = 0; i < list.count; ++i) {
    held |= uint64_t{list.low(i)} << used;
    used += list.low_bits;
    *next = static_cast<uint32_t>(held);
    next += used >> 5, held >>= used & 32, used &= 31;
  }
  *next = static_cast<uint32_t>(held);

  std::memset(list.highs, 0, (list.end - list.highs) * sizeof(uint32_t));
  uint32_t word = 0;
  for (int64_t i = 0, last = 0; i < list.count; ++i) {
    const int64_t mark = list.mark(i);
    word = (word & -uint32_t{mark >> 5 == last}) | 1u << (mark & 31);
    list.highs[last = mark >> 5] = word;
  }
}

void read_list(const IndexList list) {
  for (int i = 0; list.width == 2 && i < list.count; ++i) list.value(i) = list.values[i];
  const int64_t words = list.end - list.highs;
  int64_t marks = 0;
  for (int64_t at = 0; at < words; ++at) marks += __builtin_popcount(list.highs[at]);
  if (marks != list.count) {
    for (int i = 0; i < list.count; ++i) list.index(i) = -1;
    return;
  }
  for (int64_t at = 0, i = 0; at < words; at += 2) {
    uint64_t bits = list.highs[at] | (at + 1 < words ? uint64_t{list.highs[at + 1]} << 32 : 0);
    for (; bits; bits &= bits - 1, ++i) {
      list.index(i) = list.read(i, 32 * at + __builtin_ctzll(bits));
    }
  }
}

}  // namespace

void pack_indices(const Bucket& bucket, int32_t* entries, int width, void* payload, int threads) {
  parallel_for(bucket, bucket.count, threads, [&](int64_t number) {
    const Segment& segment = bucket.segments[number];
    if (segment.keep) write_list({bucket, segment, entries, width, payload});
  });
}

void unpack_indices(const Bucket& bucket, void* payloads, int64_t peers, int32_t* entries,
                    int width, int threads) {
  parallel_for(bucket, peers * bucket.count, threads, [&](int64_t task) {
    const Segment& segment = bucket.segments[task % bucket.count];
    read_list({bucket, segment, entries, width, payloads, task / bucket.count});
  });
}

void add_entries(const Bucket& bucket, void* payload, int threads) {
  with_format(bucket.dtype, [&](auto format) {
    using Real = typename decltype(format)::Real;
    parallel_for(bucket, bucket.count, threads, [&](int64_t number) {
      const Segment segment = bucket.segments[number];
      const Entry* entries = entries_of(bucket, segment, payload);
      for (int64_t i = 0; i < segment.keep; ++i) add_entry<Real>(segment, entries[i]);
    });
  });
}

}  // namespace gradcomp::GRADCOMP_ISA
