// Bits in the order in which they were written, lowest first. Neither end leaves its buffer,
// whatever it is asked for, so a coder need only check once that it stayed within it.
#pragma once

#include "cpu/simd.h"

namespace gradcomp::GRADCOMP_ISA {

class BitWriter {
 public:
  // The buffer has 8 bytes to spare after `room`.
  BitWriter(uint8_t* data, int64_t room) : data_(data), room_(room) {}

  // Up to 56 bits.
  GRADCOMP_INLINE void put(uint64_t bits, int count) {
    held_ |= bits << used_;
    used_ += count;
    std::memcpy(data_ + length_, &held_, sizeof held_);
    length_ = smaller(length_ + (used_ >> 3), room_);
    held_ >>= used_ & ~7;
    used_ &= 7;
  }

  GRADCOMP_INLINE void put_words(const uint32_t* begin, const uint32_t* end) {
    for (; begin < end; ++begin) put(*begin, 32);
  }

  // The bytes written, padded to a word, or `room` if they did not fit.
  GRADCOMP_INLINE int64_t finish() {
    put(0, -(8 * length_ + used_) & 31);
    return length_;
  }

 private:
  uint8_t* data_;
  int64_t room_, length_ = 0;
  uint64_t held_ = 0;
  int used_ = 0;
};

class BitReader {
 public:
  BitReader(const void* data, int64_t length)
      : data_(static_cast<const uint8_t*>(data)), length_(length) {}

  // At least the next 57 bits. Past the end they are zero.
  GRADCOMP_INLINE uint64_t peek() const {
    const int64_t byte = position_ >> 3;
    uint64_t bits = 0;
    if (__builtin_expect(byte + 8 <= length_, 1)) {
      std::memcpy(&bits, data_ + byte, sizeof bits);
    } else {
      for (int64_t at = length_ - 1; at >= byte; --at) bits = bits << 8 | data_[at];
    }
    return bits >> (position_ & 7);
  }

  GRADCOMP_INLINE void skip(int count) { position_ += count; }

  GRADCOMP_INLINE uint64_t take(int count) {
    const uint64_t bits = peek() & low_bits(count);
    skip(count);
    return bits;
  }

  GRADCOMP_INLINE void take_words(uint32_t* begin, uint32_t* end) {
    for (; begin < end; ++begin) *begin = static_cast<uint32_t>(take(32));
  }

  // Whether nothing is left but padding, and nothing was missing.
  GRADCOMP_INLINE bool is_at_end() const { return divide_up(position_, 32) * 4 == length_; }

 private:
  const uint8_t* data_;
  int64_t length_, position_ = 0;
};

}  // namespace gradcomp::GRADCOMP_ISA
