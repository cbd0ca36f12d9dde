// Vectors of the instruction set's own width. Arithmetic on them is the compiler's; only what it
// cannot express is written here, each with a portable form.
#pragma once

#include <cstdint>
#include <cstring>
#include <utility>

#include "common/arithmetic.h"

#ifdef __SSE2__
#include <immintrin.h>
#endif

namespace gradcomp::GRADCOMP_ISA {

#if defined(__AVX512F__)
constexpr int kVectorBytes = 64;
#elif defined(__AVX2__)
constexpr int kVectorBytes = 32;
#else
constexpr int kVectorBytes = 16;
#endif

template <class T>
constexpr int kLanes = kVectorBytes / sizeof(T);

template <class T, int Lanes>
struct VectorOf {
  typedef T type __attribute__((vector_size(Lanes * sizeof(T))));
};

template <class T, int Lanes = kLanes<T>>
using Vec = typename VectorOf<T, Lanes>::type;

// Calls body(position, lanes in use) over [begin, end). Only the last call can be partial.
template <int Lanes, class Body>
GRADCOMP_INLINE void for_vectors(int64_t begin, int64_t end, Body body) {
  const int rest = static_cast<uint64_t>(end - begin) % Lanes;
  for (int64_t at = begin; at < end - rest; at += Lanes) body(at, Lanes);
  if (rest) body(end - rest, rest);
}

GRADCOMP_INLINE uint64_t low_bits(int count) { return (uint64_t{1} << count) - 1; }

// Reads `count` elements from any address. The other lanes are zero.
template <class T, int Lanes = kLanes<T>>
GRADCOMP_INLINE Vec<T, Lanes> load(const T* from, int count = Lanes) {
  if (count == Lanes) {
    Vec<T, Lanes> whole;
    std::memcpy(&whole, from, sizeof whole);
    return whole;
  }
#ifdef __AVX512F__
  if constexpr (Lanes * sizeof(T) == 64) {
    return bit_cast<Vec<T, Lanes>>(_mm512_maskz_loadu_epi8(low_bits(count * sizeof(T)), from));
  } else if constexpr (Lanes * sizeof(T) == 32) {
    return bit_cast<Vec<T, Lanes>>(_mm256_maskz_loadu_epi8(low_bits(count * sizeof(T)), from));
  }
#endif
  Vec<T, Lanes> part{};
  std::memcpy(&part, from, count * sizeof(T));
  return part;
}

template <class V>
GRADCOMP_INLINE void store_past_cache(void* to, V vector) {
#ifdef __AVX512F__
  if constexpr (sizeof(V) == 64)
    return _mm512_stream_si512(static_cast<__m512i*>(to), bit_cast<__m512i>(vector));
#endif
#ifdef __AVX2__
  if constexpr (sizeof(V) == 32)
    return _mm256_stream_si256(static_cast<__m256i*>(to), bit_cast<__m256i>(vector));
#endif
#ifdef __SSE2__
  if constexpr (sizeof(V) == 16)
    return _mm_stream_si128(static_cast<__m128i*>(to), bit_cast<__m128i>(vector));
#endif
  std::memcpy(to, &vector, sizeof vector);
}

// Writes `count` lanes to any address. A streaming store skips the cache, and so saves reading the
// line that it overwrites; call finish_streaming() before another thread looks at it.
template <class T, class V>
GRADCOMP_INLINE void store(T* to, V vector, int count = sizeof(V) / sizeof(T),
                           bool streaming = false) {
  if (count * sizeof(T) != sizeof(V)) {
#ifdef __AVX512F__
    if constexpr (sizeof(V) == 64) {
      return _mm512_mask_storeu_epi8(to, low_bits(count * sizeof(T)), bit_cast<__m512i>(vector));
    }
#endif
    const V part = vector;
    std::memcpy(static_cast<void*>(to), &part, count * sizeof(T));
  } else if (streaming && reinterpret_cast<uintptr_t>(to) % sizeof(V) == 0) {
    store_past_cache(to, vector);
  } else {
    std::memcpy(static_cast<void*>(to), &vector, sizeof vector);
  }
}

GRADCOMP_INLINE void finish_streaming() {
#ifdef __SSE2__
  _mm_sfence();
#endif
}

template <class T>
GRADCOMP_INLINE Vec<T> lane_numbers() {
  Vec<T> numbers{};
  for (int lane = 0; lane < kLanes<T>; ++lane) numbers[lane] = lane;
  return numbers;
}

// By constant lanes: through its address, the vector would stay in memory in the caller's loop.
template <class T, int First, class V, int... Lane>
GRADCOMP_INLINE Vec<T, sizeof...(Lane)> lanes_from(V vector, std::integer_sequence<int, Lane...>) {
  return Vec<T, sizeof...(Lane)>{vector[First + Lane]...};
}

template <class T, int Lanes>
GRADCOMP_INLINE Vec<T, Lanes / 2> half_of(Vec<T, Lanes> vector, int which) {
  constexpr auto lanes = std::make_integer_sequence<int, Lanes / 2>();
  return which ? lanes_from<T, Lanes / 2>(vector, lanes) : lanes_from<T, 0>(vector, lanes);
}

// Combines a vector's halves, then that result's, down to one lane.
template <class T, int Lanes = kLanes<T>, class Combine>
GRADCOMP_INLINE T fold(Vec<T, Lanes> vector, Combine combine) {
  if constexpr (Lanes == 2) {
    return combine(vector[0], vector[1]);
  } else {
    const auto folded = combine(half_of<T, Lanes>(vector, 0), half_of<T, Lanes>(vector, 1));
    return fold<T, Lanes / 2>(folded, combine);
  }
}

template <class T>
GRADCOMP_INLINE int64_t sum_lanes(Vec<T> vector) {
  return fold<T>(vector, Add{});
}

// One of the vectors of doubles that it takes to hold `vector`.
template <class T>
GRADCOMP_INLINE Vec<double> widen_part(Vec<T> vector, [[maybe_unused]] int part) {
  if constexpr (sizeof(T) == sizeof(double)) {
    return vector;
  } else {
#if defined(__AVX512F__)
    return _mm512_maskz_cvtps_pd(0xff, half_of<T, kLanes<T>>(vector, part));
#elif defined(__AVX2__)
    return _mm256_cvtps_pd(half_of<T, kLanes<T>>(vector, part));
#else
    return __builtin_convertvector(half_of<T, kLanes<T>>(vector, part), Vec<double>);
#endif
  }
}

// Bit i is set where a[i] > b[i], for signed integers.
template <class T>
GRADCOMP_INLINE uint32_t greater_bits(Vec<T> a, Vec<T> b) {
  if constexpr (sizeof(T) == 4) {
#if defined(__AVX512F__)
    return _mm512_cmpgt_epi32_mask(bit_cast<__m512i>(a), bit_cast<__m512i>(b));
#elif defined(__AVX2__)
    return _mm256_movemask_ps(bit_cast<__m256>(a > b));
#elif defined(__SSE2__)
    return _mm_movemask_ps(bit_cast<__m128>(a > b));
#endif
  }
  uint32_t bits = 0;
  for (int lane = 0; lane < kLanes<T>; ++lane) bits |= uint32_t{a[lane] > b[lane]} << lane;
  return bits;
}

#if defined(__AVX2__) && !defined(__AVX512F__)
// For each 8-bit mask, the numbers of its set bits, a byte each.
struct SetBits {
  uint64_t of[256] = {};
  constexpr SetBits() {
    for (int mask = 0; mask < 256; ++mask) {
      for (int bit = 7; bit >= 0; --bit) {
        if (mask >> bit & 1) of[mask] = of[mask] << 8 | bit;
      }
    }
  }
};
inline constexpr SetBits kSetBits;
#endif

// Writes the lanes that `bits` names, in order, and returns how many. It may write a whole vector,
// so `to` needs that much room.
template <class T>
GRADCOMP_INLINE int compress(T* to, Vec<T> vector, uint32_t bits) {
#ifdef __AVX2__
  if constexpr (sizeof(T) == 4) {
#ifdef __AVX512F__
    store(to, _mm512_maskz_compress_epi32(bits, bit_cast<__m512i>(vector)));
#else
    const __m256i order = _mm256_cvtepu8_epi32(_mm_cvtsi64_si128(kSetBits.of[bits]));
    store(to, _mm256_permutevar8x32_epi32(bit_cast<__m256i>(vector), order));
#endif
    return __builtin_popcount(bits);
  }
#endif
  int count = 0;
  for (int lane = 0; lane < kLanes<T>; ++lane) {
    to[count] = vector[lane];
    count += bits >> lane & 1;
  }
  return count;
}

template <int Start, class V, int... Lane>
GRADCOMP_INLINE V every_other(V a, V b, std::integer_sequence<int, Lane...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, (Start + 2 * Lane)...);
#else
  return __builtin_shuffle(a, b, V{(Start + 2 * Lane)...});
#endif
}

// The larger of each neighbouring pair, over `a` followed by `b`.
template <class T>
GRADCOMP_INLINE Vec<T> pair_maxima(Vec<T> a, Vec<T> b) {
  constexpr auto lanes = std::make_integer_sequence<int, kLanes<T>>();
  return larger(every_other<0>(a, b, lanes), every_other<1>(a, b, lanes));
}

}  // namespace gradcomp::GRADCOMP_ISA
