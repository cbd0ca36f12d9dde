// Averages all peers' packed payloads, in rank order, in a tile that stays in the cache.
#include "cpu/kernels.h"
#include "cpu/parallel.h"
#include "cpu/rules.h"

namespace gradcomp::GRADCOMP_ISA {
namespace {

template <class Format, class Coder>
void unpack_chunk(const Bucket& bucket, const Segment& segment, Chunk chunk, Packing packing,
                  void* payloads, int64_t peers, double divisor, int32_t* status) {
  using Real = typename Format::Real;
  constexpr bool votes = std::is_same_v<Coder, Signs<Real, Rule::vote>>;
  const Real weight = votes ? 1 : static_cast<Real>(segment.scale / divisor);
  const Real verdict = static_cast<Real>(segment.scale * peers / divisor);
  Writer<Format> output(segment.gradient, is_streamed(bucket));
  const auto write = [&](int64_t at, Vec<Real> sum, int count) GRADCOMP_LAMBDA {
    if constexpr (votes) sum = majority(sum, verdict);
    output.write(at, sum, count);
  };
  Tile<Real> total{};
  for (int64_t begin = chunk.begin; begin < chunk.end; begin += kTile) {
    const int size = static_cast<int>(smaller<int64_t>(kTile, chunk.end - begin));
    for (int64_t peer = 0; peer < peers; ++peer) {
      const Coder coder{{segment, packing, {bucket, segment, packing.bits, payloads, peer}}};
      const auto* tile = reinterpret_cast<const uint8_t*>(coder.packed.tile(begin));
      uint32_t partial[Tail::kBytes / 4];
      if (size < kTile) {
        Tail{size, packing.bits}.to_tile(tile, partial);
        tile = reinterpret_cast<uint8_t*>(partial);
      }
      coder.with_decoder(begin, weight, [&](auto value_of) GRADCOMP_LAMBDA {
        const auto add = [&](auto keep) GRADCOMP_LAMBDA {
          read_tile<Real, Coder::kBits>(tile, packing.bits,
                                        [&](int at, Codes<Real> code) GRADCOMP_LAMBDA {
                                          keep(at, load(total.at + at) + value_of(code, at));
                                        });
        };
        if (peer + 1 == peers && size == kTile) {
          add([&](int at, Vec<Real> sum) GRADCOMP_LAMBDA { write(begin + at, sum, kLanes<Real>); });
        } else {
          add([&](int at, Vec<Real> sum) GRADCOMP_LAMBDA { store(total.at + at, sum); });
        }
      });
    }
    if (size < kTile) {
      for_vectors<kLanes<Real>>(0, size, [&](int64_t at, int count) GRADCOMP_LAMBDA {
        write(begin + at, load(total.at + at, count), count);
      });
    } else if (peers > 1) {
      for (int at = 0; at < kTile; at += kLanes<Real>) store(total.at + at, Vec<Real>{});
    }
  }
  output.report(status);
}

}  // namespace

void unpack_mean(const Bucket& bucket, Packing packing, void* payloads, int64_t peers,
                 double divisor, int32_t* status, int threads) {
  with_format(bucket.dtype, [&](auto format) {
    using Format = decltype(format);
    with_rule(packing.rule, [&](auto rule) {
      for_chunks(bucket, threads, [&](const Segment& segment, Chunk chunk) {
        unpack_chunk<Format, CoderFor<typename Format::Real, decltype(rule)::value>>(
            bucket, segment, chunk, packing, payloads, peers, divisor, status);
      });
    });
  });
}

}  // namespace gradcomp::GRADCOMP_ISA
