// Rounds and packs a bucket, fused with the momentum and residual update.
//
// A rule that needs sums reads its values twice. So the bucket is taken a few segments at a time,
// and the second reading finds them in the cache.
#include "cpu/kernels.h"
#include "cpu/measure.h"
#include "cpu/parallel.h"
#include "cpu/prologue.h"
#include "cpu/rules.h"

namespace gradcomp::GRADCOMP_ISA {
namespace {

template <class Format, int Want>
void measure_rows(const Segment& segment, Chunk chunk, Sums* rows) {
  const Prologue<Format> prologue(segment, false);
  rows += chunk.begin / segment.row;
  for (int64_t begin = chunk.begin; begin < chunk.end; begin += segment.row) {
    *rows++ = measure<typename Format::Real, Want>(begin, smaller(begin + segment.row, chunk.end),
                                                   [&](int64_t at, int count) GRADCOMP_LAMBDA {
                                                     prologue.prefetch(at);
                                                     return prologue.peek(at, count);
                                                   });
  }
}

template <class Coder>
void write_header(const Coder& coder, const Sums* rows) {
  uint32_t* const flags = coder.packed.live_rows();
  std::memset(flags, 0, coder.live_words() * sizeof(uint32_t));
  Sums total{};
  int64_t live = 0;
  for (int64_t row = 0; rows && row < coder.segment.rows; ++row) merge(total, rows[row]);
  for (int64_t row = 0; rows && row < coder.segment.rows; ++row) {
    if (coder.note_row(row, rows[row], total.squares)) flags[row / 32] |= 1u << row % 32, ++live;
  }
  coder.note_total(total, live);
}

// Each tile is read into the cache and measured, then encoded while the next is fetched.
template <class Format, class Coder>
void pack_chunk(const Coder& coder, Chunk chunk, uint64_t key, bool streaming) {
  using Real = typename Format::Real;
  const Prologue<Format> prologue(coder.segment, streaming);
  const int bits = coder.packing.bits;
  const bool keeps_error = coder.segment.new_residual != nullptr;
  Tile<Real> values;
  for (int64_t begin = chunk.begin; begin < chunk.end; begin += kTile) {
    const int size = static_cast<int>(smaller<int64_t>(kTile, chunk.end - begin));
    if (size < kTile) values = {};
    const auto read = [&](int64_t at, int count) GRADCOMP_LAMBDA {
      const Vec<Real> value = prologue.accumulate(begin + at, count);
      store(values.at + at, value);
      return value;
    };
    const Sums sums = measure<Real, Coder::kOfTiles>(0, size, read);
    const Real scale = coder.scale_for(sums);
    coder.note_tile(begin, sums, scale);
    auto code_of = coder.encoder({begin, values, sums, scale}, key);

    auto* const place = reinterpret_cast<uint8_t*>(coder.packed.tile(begin));
    alignas(kVectorBytes) uint8_t partial[Tail::kBytes];
    uint8_t* const tile = size < kTile ? partial : place;
    // Narrower codes are few enough to stay in the cache.
    write_tile<Real, Coder::kBits>(tile, bits, streaming && Coder::kBits == 16 && size == kTile,
                                   [&](int at) GRADCOMP_LAMBDA {
                                     if (at % kTileColumns == 0) prologue.prefetch(begin + at);
                                     return code_of(load(values.at + at));
                                   });
    if (size < kTile) Tail{size, bits}.to_stream(partial, place);

    if (!keeps_error) continue;
    coder.with_decoder(begin, -1, [&](auto value_of) GRADCOMP_LAMBDA {
      read_tile<Real, Coder::kBits>(tile, bits, [&](int at, Codes<Real> code) GRADCOMP_LAMBDA {
        const Vec<Real> error = load(values.at + at) + value_of(code, at);
        size == kTile ? prologue.keep(begin + at, error, kLanes<Real>)
                      : store(values.at + at, error);
      });
    });
    if (size < kTile) {
      for_vectors<kLanes<Real>>(0, size, [&](int64_t at, int count) {
        prologue.keep(begin + at, load(values.at + at), count);
      });
    }
  }
}

template <class Format, class Coder>
void pack_bucket(const Bucket& bucket, Packing packing, uint64_t key, void* payload, int threads) {
  const auto coder_of = [&](const Segment& segment) {
    return Coder{{segment, packing, {bucket, segment, packing.bits, payload}}};
  };
  const int64_t enough = Coder::kOfRows == kNothing ? bucket.elements
                         : threads == 1             ? 1
                                                    : 4 * kChunk * threads;
  for_runs(bucket, enough, [&](const Bucket& run) {
    const Segment &first = run.segments[0], &last = run.segments[run.count - 1];
    Buffer<Sums> sums(
        Coder::kOfRows == kNothing ? 0 : last.rows_before + last.rows - first.rows_before);
    const auto sums_of = [&](const Segment& segment) {
      return Coder::kOfRows == kNothing ? nullptr
                                        : sums.data() + (segment.rows_before - first.rows_before);
    };
    if constexpr (Coder::kOfRows != kNothing) {
      for_row_chunks(run, threads, [&](const Segment& segment, Chunk chunk) {
        measure_rows<Format, Coder::kOfRows>(segment, chunk, sums_of(segment));
      });
    }
    for (const Segment* segment = &first; segment <= &last; ++segment) {
      if (segment->size == 0) continue;
      const int64_t padding = smaller<int64_t>(segment->keep, kWordRowBytes);  // at most
      std::memset(static_cast<char*>(payload) + segment->first + segment->keep - padding, 0,
                  padding);
      write_header(coder_of(*segment), sums_of(*segment));
    }
    for_chunks(run, threads, [&](const Segment& segment, Chunk chunk) {
      pack_chunk<Format>(coder_of(segment), chunk, key, is_streamed(bucket));
    });
  });
}

}  // namespace

void pack(const Bucket& bucket, Packing packing, uint64_t key, void* payload, int threads) {
  with_format(bucket.dtype, [&](auto format) {
    using Format = decltype(format);
    with_rule(packing.rule, [&](auto rule) {
      pack_bucket<Format, CoderFor<typename Format::Real, decltype(rule)::value>>(
          bucket, packing, key, payload, threads);
    });
  });
}

}  // namespace gradcomp::GRADCOMP_ISA
