// The four gradient types, and how each is read into and written from the type of its arithmetic.
#pragma once

#include "common/segment.h"
#include "cpu/simd.h"

namespace gradcomp::GRADCOMP_ISA {

template <class T>
struct NativeFormat {
  using Stored = T;
  using Real = T;
  using Key = KeyOf<T>;
  static GRADCOMP_INLINE Vec<T> widen(Vec<T> stored) { return stored; }
  static GRADCOMP_INLINE Vec<T> narrow(Vec<T> real) { return real; }
};

struct SixteenBitFormat {
  using Stored = uint16_t;
  using Real = float;
  using Key = int32_t;
  using Halves = Vec<uint16_t, kLanes<float>>;
  using Words = Vec<uint32_t>;
  using Floats = Vec<float>;
};

// The compiler's own conversions take several instructions where there is one.
GRADCOMP_INLINE Vec<uint32_t> widen_halves(SixteenBitFormat::Halves halves) {
#if defined(__AVX512F__)
  return bit_cast<Vec<uint32_t>>(_mm512_maskz_cvtepu16_epi32(0xffff, bit_cast<__m256i>(halves)));
#elif defined(__AVX2__)
  return bit_cast<Vec<uint32_t>>(_mm256_cvtepu16_epi32(bit_cast<__m128i>(halves)));
#else
  return __builtin_convertvector(halves, Vec<uint32_t>);
#endif
}

GRADCOMP_INLINE SixteenBitFormat::Halves narrow_halves(Vec<uint32_t> words) {
#ifdef __AVX512F__
  return bit_cast<SixteenBitFormat::Halves>(
      _mm512_maskz_cvtepi32_epi16(0xffff, bit_cast<__m512i>(words)));
#else
  return __builtin_convertvector(words, SixteenBitFormat::Halves);
#endif
}

struct BFloat16 : SixteenBitFormat {
  static GRADCOMP_INLINE Floats widen(Halves stored) {
    return bit_cast<Floats>(widen_halves(stored) << 16);
  }
  static GRADCOMP_INLINE Halves narrow(Floats real) {
    return narrow_halves(to_bfloat16<Words>(real));
  }
};

struct Float16 : SixteenBitFormat {
  static GRADCOMP_INLINE Floats widen(Halves stored) {
#if defined(__AVX512F__)
    return _mm512_maskz_cvtph_ps(0xffff, bit_cast<__m256i>(stored));
#elif defined(__F16C__)
    return _mm256_cvtph_ps(bit_cast<__m128i>(stored));
#else
    const Words bits = __builtin_convertvector(stored, Words);
    const Words magnitude = bits & 0x7fff;
    const Floats tiny = __builtin_convertvector(bit_cast<Vec<int32_t>>(magnitude), Floats);
    Words wide = (magnitude << 13) + (112 << 23);
    wide = magnitude < 0x400 ? bit_cast<Words>(tiny * 0x1p-24f) : wide;
    wide = magnitude >= 0x7c00 ? wide | 0x7f800000 : wide;
    return bit_cast<Floats>(wide | (bits & 0x8000) << 16);
#endif
  }
  static GRADCOMP_INLINE Halves narrow(Floats real) {
#if defined(__AVX512F__)
    return bit_cast<Halves>(_mm512_maskz_cvtps_ph(0xffff, real, _MM_FROUND_TO_NEAREST_INT));
#elif defined(__F16C__)
    return bit_cast<Halves>(_mm256_cvtps_ph(real, _MM_FROUND_TO_NEAREST_INT));
#else
    const Words bits = bit_cast<Words>(real);
    const Words magnitude = bits & 0x7fffffff;
    // Adding one half rounds a subnormal to a multiple of 2^-24, in the low bits of the sum.
    const Words tiny = bit_cast<Words>(bit_cast<Floats>(magnitude) + 0.5f) & 0x7ff;
    Words half = (magnitude - (112 << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
    half = magnitude < (113 << 23) ? tiny : half;
    half = magnitude >= (143 << 23) ? Words{} + 0x7c00 : half;
    half = magnitude > 0x7f800000 ? Words{} + 0x7e00 : half;
    return __builtin_convertvector(half | (bits >> 16 & 0x8000), Halves);
#endif
  }
};

template <class Body>
void with_format(DType dtype, Body body) {
  switch (dtype) {
    case DType::float32:
      return body(NativeFormat<float>{});
    case DType::float64:
      return body(NativeFormat<double>{});
    case DType::float16:
      return body(Float16{});
    case DType::bfloat16:
      return body(BFloat16{});
  }
}

template <class Format>
GRADCOMP_INLINE Vec<typename Format::Real> read(const void* data, int64_t at, int count) {
  using Stored = typename Format::Stored;
  constexpr int lanes = kLanes<typename Format::Real>;
  return Format::widen(load<Stored, lanes>(static_cast<const Stored*>(data) + at, count));
}

// Writes values in a gradient's type, and notices any that is not finite once rounded.
template <class Format>
class Writer {
 public:
  using Real = typename Format::Real;
  using Key = typename Format::Key;

  Writer(void* data, bool streaming)
      : data_(static_cast<typename Format::Stored*>(data)), streaming_(streaming) {}

  GRADCOMP_INLINE void write(int64_t at, Vec<Real> values, int count) {
    const auto stored = Format::narrow(values);
    store(data_ + at, stored, count, streaming_);
    const Vec<Real> rounded = Format::widen(stored);
    not_finite_ |= bit_cast<Vec<Key>>(rounded - rounded);
  }

  GRADCOMP_INLINE void report(int32_t* status) const {
    // Indexing the lanes would keep the vector in memory throughout the caller's loop.
    const Vec<Key> zero{};
    if (greater_bits<Key>(zero, not_finite_ != zero)) {
      __atomic_fetch_or(status, kNonFinite, __ATOMIC_RELAXED);
    }
  }

 private:
  typename Format::Stored* data_;
  bool streaming_;
  Vec<Key> not_finite_{};  // x - x has no bit set exactly when x is finite
};

}  // namespace gradcomp::GRADCOMP_ISA
