// Moves codes between vectors and a tile's packed words, as packed_payload.h lays them out.
#pragma once

#include "common/packed_payload.h"
#include "cpu/simd.h"

namespace gradcomp::GRADCOMP_ISA {

template <class Real>
struct alignas(kVectorBytes) Tile {
  Real at[kTile];
};

template <class Real>
using Codes = Vec<int32_t, kLanes<Real>>;

constexpr int kWordRowBytes = kTileColumns * 4;  // one word of every column
constexpr int kMostTileBytes = kTile * 2;

// Packs code_at(i) for each vector's position i in a tile, in order. `Bits` is `bits` if that is
// known to divide 32, and otherwise 0.
template <class Real, int Bits, class CodeAt>
GRADCOMP_INLINE void write_tile(uint8_t* to, int bits, bool streaming, CodeAt code_at) {
  constexpr int lanes = kLanes<Real>, parts = kTileColumns / lanes;
  using Words = Vec<uint32_t, lanes>;
  Words words[parts] = {};
  const auto flush = [&]() GRADCOMP_LAMBDA {
    for (int p = 0; p < parts; ++p) store(to + p * lanes * 4, words[p], lanes * 4, streaming);
    to += kWordRowBytes;
  };
  if constexpr (Bits != 0) {
    for (int at = 0; at < kTile; flush()) {
#pragma GCC unroll 2
      for (int row = 0; row < 32 / Bits; ++row, at += kTileColumns) {
#pragma GCC unroll 8
        for (int p = 0; p < parts; ++p) {
          words[p] = words[p] >> Bits | bit_cast<Words>(code_at(at + p * lanes)) << (32 - Bits);
        }
      }
    }
  } else {
    for (int at = 0, used = 0; at < kTile; at += kTileColumns) {
      Words codes[parts];
#pragma GCC unroll 8
      for (int p = 0; p < parts; ++p) {
        codes[p] = bit_cast<Words>(code_at(at + p * lanes)) & ((1u << bits) - 1);
        words[p] |= codes[p] << used;
      }
      if ((used += bits) >= 32) {
        flush();
        used -= 32;
        for (int p = 0; p < parts; ++p) words[p] = codes[p] >> (bits - used);
      }
    }
  }
}

// Calls use(i, codes) for each vector's position i in a tile, with a code's top bit as its sign.
template <class Real, int Bits, class Use>
GRADCOMP_INLINE void read_tile(const uint8_t* from, int bits, Use use) {
  constexpr int lanes = kLanes<Real>, parts = kTileColumns / lanes;
  constexpr int kPrefetchBytes = 2048;
  using Words = Vec<uint32_t, lanes>;
  const auto words_at = [&](int word, int part) GRADCOMP_LAMBDA {
    const uint8_t* address = from + word * kWordRowBytes + part * lanes * 4;
    if (part == 0) __builtin_prefetch(address + kPrefetchBytes);
    return bit_cast<Words>(load<uint8_t, lanes * 4>(address));
  };
  if constexpr (Bits != 0) {
    for (int word = 0, at = 0; word < Bits; ++word) {
      Words words[parts];
      for (int p = 0; p < parts; ++p) words[p] = words_at(word, p);
#pragma GCC unroll 2
      for (int row = 0; row < 32 / Bits; ++row, at += kTileColumns) {
#pragma GCC unroll 8
        for (int p = 0; p < parts; ++p) {
          use(at + p * lanes, bit_cast<Codes<Real>>(words[p] << (32 - Bits)) >> (32 - Bits));
          words[p] >>= Bits;
        }
      }
    }
  } else {
    for (int at = 0, bit = 0; at < kTile; at += kTileColumns, bit += bits) {
      const int word = bit >> 5, spare = 32 - bits - (bit & 31);
#pragma GCC unroll 8
      for (int p = 0; p < parts; ++p) {
        const Words top = spare >= 0
                              ? words_at(word, p) << spare
                              : words_at(word, p) >> -spare | words_at(word + 1, p) << (32 + spare);
        use(at + p * lanes, bit_cast<Codes<Real>>(top) >> (32 - bits));
      }
    }
  }
}

// The codes after a segment's last whole tile are worked on as a tile, and sent as one stream.
struct Tail {
  static constexpr int kBytes = kMostTileBytes + kWordRowBytes;  // of the tile, with room to spare
  int count, bits;

  void to_stream(const uint8_t* tile, uint8_t* stream) const {
    uint64_t held = 0;
    int used = 0;
    for (int i = 0; i < count; ++i) {
      const auto [byte, shift] = place_of(i);
      uint64_t both = word_at(tile + byte);
      if (shift + bits > 32) both |= uint64_t{word_at(tile + byte + kWordRowBytes)} << 32;
      held |= (both >> shift & low_bits(bits)) << used;
      if ((used += bits) >= 32) {
        std::memcpy(stream, &held, 4);
        stream += 4, held >>= 32, used -= 32;
      }
    }
    if (used) std::memcpy(stream, &held, 4);
  }

  void to_tile(const uint8_t* stream, uint32_t* tile) const {
    std::memset(tile, 0, (bits + 1) * kWordRowBytes);
    uint64_t held = 0;
    for (int i = 0, left = 0; i < count; ++i, held >>= bits, left -= bits) {
      if (left < bits) {
        held |= uint64_t{word_at(stream)} << left;
        stream += 4, left += 32;
      }
      const auto [byte, shift] = place_of(i);
      const uint64_t both = (held & low_bits(bits)) << shift;
      tile[byte / 4] |= static_cast<uint32_t>(both);
      tile[byte / 4 + kTileColumns] |= static_cast<uint32_t>(both >> 32);
    }
  }

  struct Place {
    unsigned byte;
    int shift;
  };

  GRADCOMP_INLINE Place place_of(unsigned i) const {
    const unsigned bit = i / kTileColumns * bits;
    return {bit / 32 * kWordRowBytes + i % kTileColumns * 4, static_cast<int>(bit % 32)};
  }

  static GRADCOMP_INLINE uint32_t word_at(const uint8_t* address) {
    uint32_t word;
    std::memcpy(&word, address, sizeof word);
    return word;
  }
};

}  // namespace gradcomp::GRADCOMP_ISA
