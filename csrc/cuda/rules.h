// The packed rules, a patch at a time.
#pragma once

#include "common/packed_header.h"
#include "common/random.h"
#include "cuda/tile.h"

namespace gradcomp::cuda {

template <class Real, Rule Kind>
GRADCOMP_DEVICE Header<Real, Kind> header_of(const Bucket& bucket, const Segment& segment,
                                             Packing packing, void* payloads, int64_t peer = 0) {
  const int bits = Header<Real, Kind>::kBits ? Header<Real, Kind>::kBits : packing.bits;
  return {segment, packing, {bucket, segment, bits, payloads, peer}};
}

template <class Real, Rule Kind>
GRADCOMP_DEVICE Patch<int32_t> encode(const Header<Real, Kind>& header, const Place& place,
                                      const Patch<Real>& values, Real scale, uint64_t call_key) {
  using Rules = Header<Real, Kind>;
  Patch<int32_t> codes;
  if constexpr (Rules::kLevels) {
    const Real factor = header.factor(scale);
    const RandomKey key = random_key(call_key, header.segment.key);
    for_patch([&](int i) {
      const auto fixed = static_cast<int32_t>(fixed_level(values.at[i], factor, header.top()));
      const uint32_t random = draw(key, static_cast<uint32_t>(place.first + place.offset(i)));
      codes.at[i] = round_at_random(fixed, header.rounds_to_nearest() ? kMiddleDraw : random);
    });
  } else if constexpr (Rules::kHalves) {
    const Real factor = header.factor(scale);
    for_patch([&](int i) {
      const auto value = static_cast<float>(values.at[i] * factor);
      codes.at[i] = scale < 0 ? narrow(within_bfloat16(value), true) : narrow(value, false);
    });
  } else if constexpr (Kind == Rule::tree) {
    const Real factor = header.factor(scale);
    for_patch([&](int i) {
      codes.at[i] = static_cast<int32_t>(signed_tree_code<Real>(values.at[i] * factor));
    });
  } else if constexpr (Kind == Rule::gaussian) {
    const Gaussian<Real> gaussian{header.bits()};
    for_patch(
        [&](int i) { codes.at[i] = static_cast<int32_t>(gaussian.code(values.at[i], scale)); });
  } else if constexpr (Rules::kSigns) {
    for_patch([&](int i) { codes.at[i] = -(values.at[i] < Rules::sign_bound(call_key)); });
  } else {
    const auto tau = static_cast<Real>(header.packing.parameter);
    for_patch([&](int i) { codes.at[i] = threshold_code<int32_t>(values.at[i], tau); });
  }
  return codes;
}

// Adds what `codes` stand for, times `weight`, to `total`.
template <class Real, Rule Kind>
GRADCOMP_DEVICE void add_decoded(const Header<Real, Kind>& header, const RowFinder& rows,
                                 const Patch<int32_t>& codes, Real scale, Real weight,
                                 Patch<Real>& total) {
  using Rules = Header<Real, Kind>;
  if constexpr (Rules::kSigns) {
    const auto add = [&](int i, Real level) {
      const Gaussian<Real> gaussian{header.bits()};
      if (Kind == Rule::gaussian) level *= gaussian.template magnitude<Real>(codes.at[i]);
      total.at[i] += level;
    };
    if (rows.has_one_row()) {
      const Real positive = header.level(rows.row(0), 0, weight),
                 negative = header.level(rows.row(0), 1, weight);
      for_patch([&](int i) { add(i, codes.at[i] < 0 ? negative : positive); });
    } else {
      for_patch([&](int i) { add(i, header.level(rows.row(i), codes.at[i] < 0, weight)); });
    }
  } else {
    const Real step = header.step(scale, weight);
    for_patch([&](int i) {
      const int32_t code = Kind == Rule::threshold ? quanta(codes.at[i]) : codes.at[i];
      const Real value =
          Rules::kHalves ? widen(static_cast<uint16_t>(code), scale < 0) : static_cast<Real>(code);
      total.at[i] += (Kind == Rule::tree ? signed_tree_value<Real>(value) : value) * step;
    });
  }
}

}  // namespace gradcomp::cuda
