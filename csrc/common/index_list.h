// A segment's `keep` increasing indices in the code of Elias and Fano, whose size depends on their
// number alone. docs/payloads.md describes it, and gradcomp/ops/indices.py works out that size.
#pragma once

#include "common/arithmetic.h"
#include "common/segment.h"

namespace gradcomp {

// An entry is `width` words: an index, and in a width of 2 a value, which travels as it is.
struct IndexList {
  int32_t* entries;
  int count, width, low_bits = 0;
  uint32_t *values, *lows, *highs, *end;

  GRADCOMP_INLINE IndexList(const Bucket& bucket, const Segment& segment, int32_t* all_entries,
                            int entry_width, void* payloads, int64_t peer = 0)
      : entries(all_entries + (peer * bucket.entries + segment.first) * entry_width),
        count(static_cast<int>(segment.keep)),
        width(entry_width) {
    while (count && segment.keep << (low_bits + 1) <= segment.size) ++low_bits;
    values = static_cast<uint32_t*>(payloads) + peer * bucket.words + segment.words_before;
    lows = values + segment.keep * (width - 1);
    highs = lows + divide_up(segment.keep * low_bits, 32);
    end = values + segment.words;
  }

  GRADCOMP_INLINE int32_t& index(int64_t i) const { return entries[i * width]; }
  GRADCOMP_INLINE int32_t& value(int64_t i) const { return entries[i * 2 + 1]; }

  GRADCOMP_INLINE uint32_t low(int64_t i) const { return index(i) & ((1u << low_bits) - 1); }
  // The bit of `highs` that an entry sets.
  GRADCOMP_INLINE int64_t mark(int64_t i) const { return (index(i) >> low_bits) + i; }

  // Whatever the payload holds, the result does not wrap round into the segment.
  GRADCOMP_INLINE int32_t read(int64_t i, int64_t its_mark) const {
    const int64_t bit = i * low_bits;
    const uint64_t both = lows[bit >> 5] | uint64_t{lows[(bit + low_bits) >> 5]} << 32;
    const int64_t its_low = both >> (bit & 31) & ((1u << low_bits) - 1);
    return static_cast<int32_t>(smaller<int64_t>(INT32_MAX, (its_mark - i) << low_bits | its_low));
  }
};

}  // namespace gradcomp
