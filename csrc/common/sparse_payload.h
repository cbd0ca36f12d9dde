// A sparse payload: every segment's int32 indices, then every segment's float32 values.
// Indices count from the start of their own segment and increase strictly.
#pragma once

#include "common/arithmetic.h"
#include "common/segment.h"

namespace gradcomp {

constexpr int64_t kEntryBytes = 8;

struct Entries {
  int32_t* indices;
  float* values;
};

// One segment's entries in the payload of `peer`, where payloads lie end to end.
GRADCOMP_INLINE Entries entries_of(const Bucket& bucket, const Segment& segment, void* payloads,
                                   int64_t peer = 0) {
  char* payload = static_cast<char*>(payloads) + peer * bucket.entries * kEntryBytes;
  return {reinterpret_cast<int32_t*>(payload) + segment.first,
          reinterpret_cast<float*>(payload) + bucket.entries + segment.first};
}

}  // namespace gradcomp
