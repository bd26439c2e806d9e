#pragma once

#ifndef __F16C__
#include <c10/util/Half.h>
#endif

#include "kernels/cpu/fold.h"

namespace densecoll::cpu {
namespace {

template <class T>
struct Native {
  using Number = T;
  using Wide = Vector<T>;
  static constexpr int kBytes = sizeof(Wide);
  static Wide widen(const std::byte* from) { return load<Wide>(from); }
  static void narrow(std::byte* to, Wide value) { store(to, value); }
};

// Any byte but 0 is true, and true is written as 1.
struct Bool : Native<int8_t> {
  static Wide widen(const std::byte* from) { return (load<Wide>(from) != 0) & 1; }
};

struct SixteenBit {
  using Number = float;
  using Wide = Vector<float>;
  static constexpr int kCount = sizeof(Wide) / sizeof(float);
  static constexpr int kBytes = 2 * kCount;
};

struct Float16 : SixteenBit {
#ifdef __F16C__
  static Wide widen(const std::byte* from) { return _mm256_cvtph_ps(load<__m128i>(from)); }
  static void narrow(std::byte* to, Wide value) {
    store(to, _mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT));
  }
#else
  static Wide widen(const std::byte* from) {
    Wide value;
    for (int i = 0; i < kCount; ++i) value[i] = load<c10::Half>(from + 2 * i);
    return value;
  }
  static void narrow(std::byte* to, Wide value) {
    for (int i = 0; i < kCount; ++i) store(to + 2 * i, c10::Half(value[i]));
  }
#endif
};

// The upper half of a float32.
struct BFloat16 : SixteenBit {
  using Bits = Vector<uint32_t>;
  using Halves = Vector<uint16_t, kCount>;

  static Wide widen(const std::byte* from) {
#ifdef __AVX2__
    return Wide(Bits(_mm256_cvtepu16_epi32(load<__m128i>(from))) << 16);
#else
    return Wide(__builtin_convertvector(load<Halves>(from), Bits) << 16);
#endif
  }
  static void narrow(std::byte* to, Wide value) {
    const Bits bits = Bits(value);
    const Bits nearest_even = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16;
    const Bits rounded = value == value ? nearest_even : Bits{} + 0x7FC0;
    store(to, __builtin_convertvector(rounded, Halves));
  }
};

// Signed types share the unsigned loops, which wrap, for all but ordering.
template <class T>
Fold integer_fold(ReduceOp op) {
  using enum ReduceOp;
  if (op == kMin || op == kMax) return fold_among<Native<T>, kMin, kMax>(op);
  if (op == kSum || op == kProduct) {
    return fold_among<Native<std::make_unsigned_t<T>>, kSum, kProduct>(op);
  }
  return fold_among<Native<uint8_t>, kAnd, kOr, kXor>(op);
}

Fold vector_fold(Reduction reduction) {
  const ReduceOp op = reduction.op;
  switch (reduction.scalar) {
    case Scalar::kBool:
      return fold_among<Bool, ReduceOp::kAnd, ReduceOp::kOr, ReduceOp::kXor>(op);
    case Scalar::kInt8:
      return integer_fold<int8_t>(op);
    case Scalar::kInt16:
      return integer_fold<int16_t>(op);
    case Scalar::kInt32:
      return integer_fold<int32_t>(op);
    case Scalar::kInt64:
      return integer_fold<int64_t>(op);
    case Scalar::kUInt8:
      return integer_fold<uint8_t>(op);
    case Scalar::kUInt16:
      return integer_fold<uint16_t>(op);
    case Scalar::kUInt32:
      return integer_fold<uint32_t>(op);
    case Scalar::kUInt64:
      return integer_fold<uint64_t>(op);
    case Scalar::kFloat16:
      return floating_fold<Float16>(op);
    case Scalar::kBFloat16:
      return floating_fold<BFloat16>(op);
    case Scalar::kFloat32:
      return floating_fold<Native<float>>(op);
    case Scalar::kFloat64:
      return floating_fold<Native<double>>(op);
    default:
      return nullptr;
  }
}

Fold widening_fold(Reduction reduction) {
  return reduction.scalar == Scalar::kFloat16
             ? floating_fold<Float16, Native<float>>(reduction.op)
             : floating_fold<BFloat16, Native<float>>(reduction.op);
}

Fold narrowing_fold(Reduction reduction) {
  using enum ReduceOp;
  return reduction.scalar == Scalar::kFloat16
             ? converting_fold_among<Native<float>, Float16, kSum, kAvg>(reduction.op)
             : converting_fold_among<Native<float>, BFloat16, kSum, kAvg>(reduction.op);
}

}  // namespace
}  // namespace densecoll::cpu
