// A warp has one tile of a packed payload, and moves codes between its patches and the words that
// packed_payload.h lays out. A thread's patch is four rows of four columns.
#pragma once

#include "common/packed_payload.h"
#include "cuda/patch.h"

namespace gradcomp::cuda {

static_assert(kTile == kWarp * kPatch && kTileColumns == kPatch);
constexpr int kMostTileWords = kTile / 2;

class Tile {
 public:
  const int64_t begin;
  const int size;  // zero or less past the segment's end
  const Place place;

  GRADCOMP_DEVICE Tile(int64_t chunk, int64_t elements)
      : begin(chunk * kChunk + warp() * kTile),
        size(static_cast<int>(smaller<int64_t>(kTile, elements - begin))),
        place(Place::in_run(begin + row() * kTileColumns + column(), kTileColumns, elements)) {}

  // `words` is shared memory of this warp's own.
  GRADCOMP_DEVICE void write(const Patch<int32_t>& codes, int bits, uint32_t* words,
                             uint32_t* to) const {
    const int count = static_cast<int>(code_words(size, bits));
    for (int i = lane(); i < count; i += kWarp) words[i] = 0;
    __syncwarp();
    if (size == kTile) {
      for_runs<true>([&](Run run) { put(run, codes, bits, words); });
    } else {
      for_runs<false>([&](Run run) { put(run, codes, bits, words); });
    }
    __syncwarp();
    for (int i = lane(); i < count; i += kWarp) to[i] = words[i];
  }

  // With a code's top bit as its sign.
  GRADCOMP_DEVICE Patch<int32_t> read(const uint32_t* from, int bits) const {
    Patch<int32_t> codes;
    if (size == kTile) {
      for_runs<true>([&](Run run) { get(run, from, bits, codes); });
    } else {
      for_runs<false>([&](Run run) { get(run, from, bits, codes); });
    }
    return codes;
  }

 private:
  static GRADCOMP_DEVICE int row() { return lane() / kQuad * kQuad; }
  static GRADCOMP_DEVICE int column() { return lane() % kQuad * kQuad; }

  // Up to four of this thread's codes that follow each other in a stream of bits.
  struct Run {
    int first, step, count;  // in the patch
    int position;            // in the stream, in codes
    int stream, word_step;   // where the stream's words are
  };

  // In a whole tile the streams are the columns. What is left after the last is one stream.
  template <bool Whole, class Body>
  GRADCOMP_DEVICE void for_runs(Body body) const {
#pragma unroll
    for (int i = 0; i < kQuad; ++i) {
      body(Whole ? Run{i, kQuad, kQuad, row(), column() + i, kTileColumns}
                 : Run{i * kQuad, 1, place.counts[i], (row() + i) * kTileColumns + column(), 0, 1});
    }
  }

  // A run of 16-bit codes starts on a word, so every run lies within two.
  static GRADCOMP_DEVICE void put(Run run, const Patch<int32_t>& codes, int bits, uint32_t* words) {
    uint64_t joined = 0;
#pragma unroll
    for (int i = 0; i < kQuad; ++i) {
      const uint32_t code = codes.at[run.first + i * run.step] & ((1u << bits) - 1);
      if (i < run.count) joined |= bits == 16 ? uint64_t{code} << 16 * i : code << bits * i;
    }
    const int bit = run.position * bits, word = run.stream + bit / 32 * run.word_step;
    joined <<= bit % 32;
    if (run.count) atomicOr(words + word, static_cast<uint32_t>(joined));
    if (spills(run, bits))
      atomicOr(words + word + run.word_step, static_cast<uint32_t>(joined >> 32));
  }

  static GRADCOMP_DEVICE void get(Run run, const uint32_t* words, int bits, Patch<int32_t>& codes) {
    const int bit = run.position * bits, word = run.stream + bit / 32 * run.word_step;
    uint64_t joined = run.count ? words[word] : 0;
    if (spills(run, bits)) joined |= uint64_t{words[word + run.word_step]} << 32;
    joined >>= bit % 32;
#pragma unroll
    for (int i = 0; i < kQuad; ++i) {
      const uint32_t low = bits == 16 ? static_cast<uint32_t>(joined >> 16 * i)
                                      : static_cast<uint32_t>(joined) >> bits * i;
      codes.at[run.first + i * run.step] = static_cast<int32_t>(low << (32 - bits)) >> (32 - bits);
    }
  }

  static GRADCOMP_DEVICE bool spills(Run run, int bits) {
    return bits > 2 && run.position * bits % 32 + run.count * bits > 32;
  }
};

// Which of the segment's own rows each element of a thread's patch lies in, for one division.
class RowFinder {
 public:
  GRADCOMP_DEVICE RowFinder(const Segment& segment, const Place& place) {
    const auto length = static_cast<uint32_t>(segment.row);
    const auto position = static_cast<uint32_t>(smaller(place.first, segment.size - 1));
    first_ = position / length;
    last_ = static_cast<int>(segment.rows - 1);
    // A patch is narrower than kReach, so a longer row can be treated as its own last kReach.
    const uint32_t kept = smaller<uint32_t>(length, kReach);
    along_ = kept - smaller(kept, (first_ + 1) * length - position);
    inverse_ = (1 << 16) / kept + 1;
  }

  GRADCOMP_DEVICE int row(int i) const {
    const uint32_t along = along_ + i / kQuad * kTileColumns + i % kQuad;
    return smaller(last_, first_ + static_cast<int>(along * inverse_ >> 16));
  }

  GRADCOMP_DEVICE bool has_one_row() const { return row(kPatch - 1) == first_; }

 private:
  static constexpr int kReach = kQuad * kTileColumns;
  int first_, last_;
  uint32_t along_, inverse_;
};

}  // namespace gradcomp::cuda
