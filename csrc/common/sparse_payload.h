// A sparse payload: each segment's entries, whose indices count from the segment's own start and
// increase strictly.
#pragma once

#include "common/rounding.h"
#include "common/segment.h"

namespace gradcomp {

struct Entry {
  int32_t index;
  float value;
};

// One segment's entries in the payload of `peer`, where payloads lie end to end.
GRADCOMP_INLINE Entry* entries_of(const Bucket& bucket, const Segment& segment, void* payloads,
                                  int64_t peer = 0) {
  return static_cast<Entry*>(payloads) + peer * bucket.entries + segment.first;
}

// The entry for the element that has `value`, which leaves the new residual as far as it fits.
template <class Real>
GRADCOMP_INLINE Entry take_entry(const Segment& segment, int64_t position, Real value,
                                 bool masking) {
  const Entry entry{static_cast<int32_t>(position), entry_value(value)};
  static_cast<Real*>(segment.new_residual)[position] = value - entry.value;
  if (masking && segment.new_momentum) static_cast<Real*>(segment.new_momentum)[position] = 0;
  return entry;
}

// What has all but decayed away counts as zero, since some processors are slow with subnormals.
template <class Value, class Real>
GRADCOMP_INLINE Value scaled_base(Value base, Real gain) {
  return (larger(base, -base) < kLeastScale<Real> ? Value{} : base) * gain;
}

// An index that is out of range is passed over.
template <class Real>
GRADCOMP_INLINE void add_entry(const Segment& segment, Entry entry) {
  if (entry.index < 0 || entry.index >= segment.size) return;
  static_cast<Real*>(segment.gradient)[entry.index] +=
      entry.value * static_cast<Real>(segment.scale);
}

}  // namespace gradcomp
