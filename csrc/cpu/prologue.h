// The start of every encoder: read the gradient, apply momentum and add the residual.
#pragma once

#include "cpu/formats.h"

namespace gradcomp::GRADCOMP_ISA {

template <class Format>
class Prologue {
 public:
  using Real = typename Format::Real;

  Prologue(const Segment& segment, bool streaming)
      : gradient_(segment.gradient),
        momentum_(static_cast<const Real*>(segment.momentum)),
        new_momentum_(static_cast<Real*>(segment.new_momentum)),
        residual_(static_cast<const Real*>(segment.residual)),
        new_residual_(static_cast<Real*>(segment.new_residual)),
        gain_(static_cast<Real>(segment.gain)),
        beta_(static_cast<Real>(segment.beta)),
        nesterov_(segment.nesterov),
        streaming_(streaming) {}

  // Returns what is waiting to be sent, and writes the new momentum: zero if `masked`.
  GRADCOMP_INLINE Vec<Real> accumulate(int64_t at, int count, bool masked = false) const {
    return waiting(at, count, [&](Vec<Real> momentum) {
      store(new_momentum_ + at, masked ? Vec<Real>{} : momentum, count, streaming_);
    });
  }

  // The same value, with nothing written.
  GRADCOMP_INLINE Vec<Real> peek(int64_t at, int count) const {
    return waiting(at, count, [](Vec<Real>) {});
  }

  // For loops that pause to compute, during which the processor's own prefetching stops.
  GRADCOMP_INLINE void prefetch(int64_t at) const {
    constexpr int64_t kAhead = 1024;
    __builtin_prefetch(static_cast<const typename Format::Stored*>(gradient_) + at + kAhead);
    if (momentum_) __builtin_prefetch(momentum_ + at + kAhead);
    if (residual_) __builtin_prefetch(residual_ + at + kAhead);
  }

  GRADCOMP_INLINE void keep(int64_t at, Vec<Real> unsent, int count) const {
    if (new_residual_) store(new_residual_ + at, unsent, count, streaming_);
  }

 private:
  template <class KeepMomentum>
  GRADCOMP_INLINE Vec<Real> waiting(int64_t at, int count, KeepMomentum keep_momentum) const {
    Vec<Real> value = read<Format>(gradient_, at, count) * gain_;
    if (momentum_) {
      Vec<Real> momentum = load(momentum_ + at, count);
      value = apply_momentum(value, momentum, beta_, nesterov_);
      keep_momentum(momentum);
    }
    return residual_ ? load(residual_ + at, count) + value : value;
  }

  const void* gradient_;
  const Real* momentum_;
  Real* new_momentum_;
  const Real* residual_;
  Real* new_residual_;
  Real gain_, beta_;
  bool nesterov_, streaming_;
};

}  // namespace gradcomp::GRADCOMP_ISA
