// The lossless codes of varying length. A segment is a part of `words` words, with `size` codes or
// values at its start.
#include "cpu/kernels.h"
#include "cpu/largest.h"
#include "cpu/omega.h"
#include "cpu/zero_runs.h"

namespace gradcomp::GRADCOMP_ISA {
namespace {

// For float32 values, most of which have the least magnitude. Those take only a flag and a sign.
struct Repeats {
  static constexpr uint32_t kMagnitude = kMagnitudeBits<int32_t>;

  static GRADCOMP_INLINE void shorten(const Segment& segment, int, const uint32_t* part,
                                      BitWriter& message) {
    const int64_t count = segment.size;
    uint32_t least = kMagnitude;
    for (int64_t i = 0; i < count; ++i) least = smaller(least, part[i] & kMagnitude);
    message.put(least, 31);
    for (int64_t i = 0; i < count; ++i) {
      const uint64_t differs = (part[i] & kMagnitude) != least;
      const uint64_t magnitude = part[i] & kMagnitude & -differs;
      message.put(differs | part[i] >> 31 << 1 | magnitude << 2, 2 + (31 & -differs));
    }
    message.put_words(part + count, part + segment.words);
  }

  static GRADCOMP_INLINE bool restore(const Segment& segment, int, BitReader& message,
                                      uint32_t* part) {
    const uint64_t least = message.take(31);
    for (int64_t i = 0, count = segment.size; i < count; ++i) {
      const uint64_t bits = message.peek(), differs = -(bits & 1);
      const uint64_t magnitude = (bits >> 2 & kMagnitude & differs) | (least & ~differs);
      part[i] = static_cast<uint32_t>(magnitude | (bits & 2) << 30);
      message.skip(2 + (31 & differs));
    }
    message.take_words(part + segment.size, part + segment.words);
    return true;
  }
};

template <class Body>
void with_scheme(Scheme scheme, Body body) {
  switch (scheme) {
    case Scheme::zero_runs:
      return body(ZeroRuns{});
    case Scheme::omega:
      return body(Omega{});
    case Scheme::repeats:
      return body(Repeats{});
  }
}

}  // namespace

void shorten(const Bucket& bucket, Scheme scheme, int bits, const uint32_t* payload,
             uint8_t* message, int64_t* length, int) {
  with_scheme(scheme, [&](auto code) {
    BitWriter writer(message, 4 * bucket.words);
    for (int64_t number = 0; number < bucket.count; ++number) {
      const Segment segment = bucket.segments[number];
      if (segment.size) code.shorten(segment, bits, payload + segment.words_before, writer);
    }
    *length = writer.finish();
  });
}

void restore(const Bucket& bucket, Scheme scheme, int bits, const uint8_t* message, int64_t length,
             uint32_t* payload, int32_t* status, int) {
  with_scheme(scheme, [&](auto code) {
    BitReader reader(message, length);
    bool is_sound = true;
    for (int64_t number = 0; is_sound && number < bucket.count; ++number) {
      const Segment segment = bucket.segments[number];
      if (segment.size)
        is_sound = code.restore(segment, bits, reader, payload + segment.words_before);
    }
    if (!is_sound || !reader.is_at_end()) *status |= kDamaged;
  });
}

}  // namespace gradcomp::GRADCOMP_ISA
