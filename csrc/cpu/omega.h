// QSGD's code for parts of levels: for each that is not zero, its gap, its sign and its magnitude.
// Numbers are in Elias's omega code, and a last gap leads to just past the end.
#pragma once

#include "cpu/bit_stream.h"
#include "cpu/tile.h"

namespace gradcomp::GRADCOMP_ISA {

struct Codeword {
  uint64_t value;  // the bits of a number, or the number that bits stand for
  int length;
};

constexpr Codeword to_omega(uint64_t number) {
  Codeword code{0, 1};
  for (; number > 1; number = 63 - __builtin_clzll(number)) {
    for (uint64_t left = number; left; left >>= 1) {
      code = {code.value << 1 | (left & 1), code.length + 1};
    }
  }
  return code;
}

// Zero, which has no code, if the number has over 32 bits.
constexpr Codeword from_omega(uint64_t bits) {
  Codeword number{1, 0};
  while (bits >> number.length & 1) {
    if (number.value > 31) return {0, 0};
    const int end = number.length + static_cast<int>(number.value) + 1;
    for (number.value = 0; number.length < end; ++number.length) {
      number.value = number.value << 1 | (bits >> number.length & 1);
    }
  }
  return {number.value, number.length + 1};
}

struct OmegaTables {
  static constexpr int kPeeked = 12;
  struct Short {
    uint32_t bits : 24, length : 8;
  } of_gap[kTile] = {}, of_level[256] = {};
  struct Step {
    uint8_t length;  // zero if the bits that were peeked at are too few
    int8_t level;
    uint16_t gap;
  } steps[1 << kPeeked] = {};

  constexpr OmegaTables() {
    for (int gap = 1; gap < kTile; ++gap) {
      const Codeword code = to_omega(gap);
      of_gap[gap] = {uint32_t(code.value) & 0xffffff, uint8_t(code.length)};
    }
    for (int level = -127; level < 128; ++level) {
      const Codeword code = to_omega(level < 0 ? -level : level);
      const Short second = of_level[level & 255] = {
          uint32_t(code.value << 1 | (level < 0)) & 0xffffff, uint8_t(code.length + 1)};
      for (int gap = 1; level && of_gap[gap].length + second.length <= kPeeked; ++gap) {
        const int length = of_gap[gap].length + second.length;
        int bits = of_gap[gap].bits | second.bits << of_gap[gap].length;
        for (; bits < 1 << kPeeked; bits += 1 << length) {
          steps[bits] = {uint8_t(length), int8_t(level), uint16_t(gap)};
        }
      }
    }
  }
};

struct Omega {
  static constexpr OmegaTables kTables{};

  static GRADCOMP_INLINE void shorten(const Segment& segment, int bits, const uint32_t* part,
                                      BitWriter& message) {
    message.put_words(part + code_words(segment.size, bits), part + segment.words);
    int64_t last = -1;
    for (int64_t begin = 0; begin < segment.size; begin += kTile) {
      const int size = static_cast<int>(smaller<int64_t>(kTile, segment.size - begin));
      const auto* tile = reinterpret_cast<const uint8_t*>(part + begin / 32 * bits);
      uint32_t partial[Tail::kBytes / 4];
      if (size < kTile) {
        Tail{size, bits}.to_tile(tile, partial);
        tile = reinterpret_cast<uint8_t*>(partial);
      }
      int32_t used[kTile + kLanes<int32_t>];  // a position, above a byte of level
      int found = 0;
      read_tile<float, 0>(tile, bits, [&](int at, Codes<float> codes) GRADCOMP_LAMBDA {
        const Vec<int32_t> both = (lane_numbers<int32_t>() + at) << 8 | (codes & 255);
        found += compress(used + found, both, greater_bits<int32_t>(codes & 255, Vec<int32_t>{}));
      });
      for (int i = 0; i < found; ++i) {
        const int64_t position = begin + (used[i] >> 8), gap = position - last;
        const OmegaTables::Short level = kTables.of_level[used[i] & 255];
        if (__builtin_expect(gap < kTile, 1)) {
          const OmegaTables::Short first = kTables.of_gap[gap];
          message.put(first.bits | uint64_t{level.bits} << first.length,
                      first.length + level.length);
        } else {
          put_number(message, gap);
          message.put(level.bits, level.length);
        }
        last = position;
      }
    }
    put_number(message, segment.size - last);
  }

  static GRADCOMP_INLINE bool restore(const Segment& segment, int bits, BitReader& message,
                                      uint32_t* part) {
    message.take_words(part + code_words(segment.size, bits), part + segment.words);
    const int top = (1 << (bits - 1)) - 1;
    int64_t position = -1;
    int level = 0;  // at `position`, and yet to be stored
    bool is_sound = true;
    for (int64_t begin = 0; begin < segment.size; begin += kTile) {
      const int size = static_cast<int>(smaller<int64_t>(kTile, segment.size - begin));
      alignas(kVectorBytes) int32_t codes[kTile] = {};
      uint64_t held = 0;  // lasts for four steps
      for (unsigned turn = 0; position < begin + size; ++turn) {
        codes[position & (kTile - 1)] = level;
        if (turn % 4 == 0) held = message.peek();
        const OmegaTables::Step step = kTables.steps[held & low_bits(kTables.kPeeked)];
        if (__builtin_expect(step.length && position + step.gap < segment.size, 1)) {
          message.skip(step.length);
          held >>= step.length, position += step.gap, level = step.level;
        } else {
          const int64_t gap = take_number(message);
          if (gap == 0) return false;
          if ((position += gap) >= segment.size) break;
          const bool negative = message.take(1);
          const int64_t magnitude = take_number(message);
          if (magnitude == 0 || magnitude > top) return false;
          level = static_cast<int>(negative ? -magnitude : magnitude);
          held = message.peek();
        }
        is_sound &= unsigned(level + top) <= unsigned(2 * top);
      }
      auto* const place = reinterpret_cast<uint8_t*>(part + begin / 32 * bits);
      alignas(kVectorBytes) uint8_t partial[Tail::kBytes];
      write_tile<float, 0>(size < kTile ? partial : place, bits, false,
                           [&](int at) GRADCOMP_LAMBDA { return load(codes + at); });
      if (size < kTile) Tail{size, bits}.to_stream(partial, place);
    }
    return is_sound && position == segment.size;
  }

  static GRADCOMP_INLINE void put_number(BitWriter& message, int64_t number) {
    const Codeword code = to_omega(number);
    message.put(code.value, code.length);
  }

  static GRADCOMP_INLINE int64_t take_number(BitReader& message) {
    const Codeword number = from_omega(message.peek());
    message.skip(number.length);
    return static_cast<int64_t>(number.value);
  }
};

}  // namespace gradcomp::GRADCOMP_ISA
