// 3LC's code for ternary parts: five codes to a byte in base 3, and a byte for a run of zero bytes.
#pragma once

#include "common/packed_payload.h"
#include "cpu/bit_stream.h"

namespace gradcomp::GRADCOMP_ISA {

struct Base3 {
  static constexpr int kBits = 10;  // of a group of five packed codes
  static constexpr int kZeros = 121, kRunFrom = 241, kLongestRun = 14;
  uint8_t byte_of[1 << kBits] = {}, groups_in[256] = {};
  uint16_t group_of[256] = {};

  constexpr Base3() {
    for (int byte = 0; byte < 256; ++byte) {
      groups_in[byte] = byte < 243 ? 1 : byte - kRunFrom;
      if (byte >= 243) continue;
      for (int place = 4, left = byte; place >= 0; --place, left /= 3) {
        group_of[byte] |= ((left % 3 - 1) & 3) << 2 * place;
      }
      byte_of[group_of[byte]] = byte;
    }
  }
};

struct ZeroRuns {
  static constexpr Base3 kBase3{};
  static constexpr int kGroupsAtOnce = 5;

  static GRADCOMP_INLINE void shorten(const Segment& segment, int, const uint32_t* part,
                                      BitWriter& message) {
    const int64_t words = code_words(segment.size, 2);
    BitReader codes(part, 4 * words);
    // A group is written at once, unless it is zero; the run then waits for whatever ends it.
    int run = 0;
    const auto run_byte = [&] { return run == 1 ? Base3::kZeros : Base3::kRunFrom + run; };
    for (int64_t left = divide_up(32 * words, Base3::kBits); left > 0; left -= kGroupsAtOnce) {
      const int groups = static_cast<int>(smaller<int64_t>(left, kGroupsAtOnce));
      uint64_t held = codes.take(groups * Base3::kBits);
      if (held == 0) {
        const bool is_full = (run += groups) >= Base3::kLongestRun;
        message.put(255 * is_full, 8 * is_full);
        run -= Base3::kLongestRun * is_full;
        continue;
      }
      for (int i = 0; i < groups; ++i, held >>= Base3::kBits) {
        const uint64_t byte = kBase3.byte_of[held & low_bits(Base3::kBits)];
        const bool is_zero = byte == Base3::kZeros;
        run += is_zero;
        const int flushed = 8 * ((run > 0) & (!is_zero | (run == Base3::kLongestRun)));
        const int count = flushed + 8 * !is_zero;
        message.put((byte << flushed | (run_byte() & low_bits(flushed))) & low_bits(count), count);
        run &= -(count == 0);
      }
    }
    if (run) message.put(run_byte(), 8);
    message.put_words(part + words, part + segment.words);
  }

  // A store may reach 3 bytes into the header, which is written last.
  static GRADCOMP_INLINE bool restore(const Segment& segment, int, BitReader& message,
                                      uint32_t* part) {
    const int64_t words = code_words(segment.size, 2);
    std::memset(part, 0, 4 * words);
    int64_t bit = 0;
    for (uint32_t held = 0; bit < 32 * words;) {
      const uint64_t byte = message.take(8);
      held |= uint32_t{kBase3.group_of[byte]} << (bit & 7);
      std::memcpy(reinterpret_cast<uint8_t*>(part) + (bit >> 3), &held, sizeof held);
      const int bits = Base3::kBits * kBase3.groups_in[byte];
      held >>= smaller<int>(24, ((bit & 7) + bits) & ~7);
      bit += bits;
    }
    message.take_words(part + words, part + segment.words);
    return bit < 32 * words + Base3::kBits;
  }
};

}  // namespace gradcomp::GRADCOMP_ISA
