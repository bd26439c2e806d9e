#pragma once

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
  static Wide widen(const std::byte* from) { return Wide(load_float16(from)); }
  static void narrow(std::byte* to, Wide value) { store_float16(to, value); }
};

// The upper half of a float32.
struct BFloat16 : SixteenBit {
  using Bits = Vector<uint32_t>;

  static Wide widen(const std::byte* from) { return Wide(Bits(load_extended(from)) << 16); }
  static void narrow(std::byte* to, Wide value) {
    store(to, __builtin_convertvector(rounded(value) >> 16, Vector<uint16_t, kCount>));
  }
  // The upper half of the result is the nearest value, with ties to even.
  static Bits rounded(Wide value) {
    const Bits bits = Bits(value);
    return value == value ? bits + 0x7FFF + ((bits >> 16) & 1) : Bits{} + 0x7FC00000;
  }
};

// Between bfloat16 and itself, the order of the elements in a register is free. Taking the even and
// the odd ones apart needs no shuffle.
struct BFloat16Pairs {
  using Number = float;
  using Wide = Vector<float>;
  using Bits = Vector<uint32_t>;
  static constexpr int kBytes = sizeof(Bits);
  static constexpr int kParts = 2;

  static Wide widen(const std::byte* from, int part) {
    return Wide(part == 0 ? load<Bits>(from) << 16 : load<Bits>(from) & 0xFFFF0000);
  }
  static void narrow(std::byte* to, Wide low, Wide high) {
    store(to, BFloat16::rounded(low) >> 16 | (BFloat16::rounded(high) & 0xFFFF0000));
  }
};

// Signed types share the unsigned loops, which wrap, for all but ordering.
template <class T>
Fold integer_fold(ReduceOp op) {
  using enum ReduceOp;
  // An average sums in a type that cannot overflow, and divides towards zero.
  using Total = std::conditional_t<sizeof(T) == 8, __int128, int64_t>;
  if (op == kAvg) return fold_among<Widened<T, Total>, kAvg>(op);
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
      return floating_fold<BFloat16Pairs>(op);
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
