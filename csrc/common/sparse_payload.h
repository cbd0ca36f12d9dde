// A sparse payload: each segment's entries, whose indices count from the segment's own start and
// increase strictly.
#pragma once

#include "common/arithmetic.h"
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

}  // namespace gradcomp
