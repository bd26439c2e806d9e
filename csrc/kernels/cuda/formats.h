#pragma once

// A *format* says how a Stored element becomes the Total in which it is combined, and how that is
// rounded back. Each gives the bits that the CPU's kernels give, but for NaNs' signs and payloads.

#include <c10/util/Float8_e4m3fn.h>
#include <c10/util/Float8_e4m3fnuz.h>
#include <c10/util/Float8_e5m2.h>
#include <c10/util/Float8_e5m2fnuz.h>
#include <c10/util/Float8_e8m0fnu.h>
#include <c10/util/Half.h>

#include <type_traits>

#include "kernels/cuda/table.h"

namespace densecoll::cuda {

inline constexpr uint32_t kFloatNan = 0x7FC00000;

// A type that torch converts to float and back.
template <class Bits, class Type>
struct Converted {
  using Stored = Bits;
  using Total = float;

  DENSECOLL_ANYWHERE static float widen(Stored bits, const Arithmetic&) {
    return Type(bits, Type::from_bits());
  }
  DENSECOLL_ANYWHERE static Stored narrow(float value, const Arithmetic&) { return Type(value).x; }
};
struct Float16 : Converted<uint16_t, c10::Half> {};

// All five kinds, told apart at run time.
struct Float8 {
  using Stored = uint8_t;
  using Total = float;

  template <class Visit>
  DENSECOLL_ANYWHERE static auto with_kind(const Arithmetic& how, Visit visit) {
    const Scalar scalar = how.reduction.scalar;
    if (scalar == Scalar::kFloat8E4M3) return visit(Converted<Stored, c10::Float8_e4m3fn>{});
    if (scalar == Scalar::kFloat8E4M3Uz) return visit(Converted<Stored, c10::Float8_e4m3fnuz>{});
    if (scalar == Scalar::kFloat8E5M2) return visit(Converted<Stored, c10::Float8_e5m2>{});
    if (scalar == Scalar::kFloat8E5M2Uz) return visit(Converted<Stored, c10::Float8_e5m2fnuz>{});
    return visit(Converted<Stored, c10::Float8_e8m0fnu>{});
  }
  DENSECOLL_ANYWHERE static float widen(Stored bits, const Arithmetic& how) {
    return with_kind(how, [&](auto kind) { return kind.widen(bits, how); });
  }
  DENSECOLL_ANYWHERE static Stored narrow(float value, const Arithmetic& how) {
    return with_kind(how, [&](auto kind) { return kind.narrow(value, how); });
  }
};

// The upper half of a float32.
struct BFloat16 {
  using Stored = uint16_t;
  using Total = float;

  DENSECOLL_ANYWHERE static float widen(Stored bits, const Arithmetic&) {
    return same_bits<float>(uint32_t{bits} << 16);
  }
  DENSECOLL_ANYWHERE static Stored narrow(float value, const Arithmetic&) {
    const uint32_t bits = same_bits<uint32_t>(value);
    return (value == value ? bits + 0x7FFF + (bits >> 16 & 1) : kFloatNan) >> 16;
  }
};

template <class Bits, class Number>
struct Native {
  using Stored = Bits;
  using Total = Number;

  DENSECOLL_ANYWHERE static Total widen(Stored bits, const Arithmetic&) {
    return same_bits<Total>(bits);
  }
  DENSECOLL_ANYWHERE static Stored narrow(Total value, const Arithmetic&) {
    return same_bits<Stored>(value);
  }
};
using Float32 = Native<uint32_t, float>;
using Float64 = Native<uint64_t, double>;

// Signed, unsigned or bool, told apart at run time. A total is in two's complement, and wide enough
// that the sum for AVG cannot overflow.
template <class Bits>
struct Integer {
  using Stored = Bits;
  using Total = std::conditional_t<sizeof(Bits) == 8, __uint128_t, uint64_t>;

  DENSECOLL_ANYWHERE static Total widen(Stored bits, const Arithmetic& how) {
    if (sizeof(Bits) == 1 && how.reduction.scalar == Scalar::kBool) return bits != 0;
    if (how.reduction.scalar >= Scalar::kUInt8) return bits;
    return static_cast<Total>(static_cast<std::make_signed_t<Bits>>(bits));
  }
  DENSECOLL_ANYWHERE static Stored narrow(Total value, const Arithmetic&) {
    return static_cast<Stored>(value);
  }
};

// Aligned only as its parts are.
template <class T>
struct Pair {
  T real;
  T imag;
};

// For PRODUCT. The other operators treat a complex number as two real ones.
template <class Part>
struct Complex {
  using Stored = Pair<typename Part::Stored>;
  using Total = Pair<typename Part::Total>;

  DENSECOLL_ANYWHERE static Total widen(Stored bits, const Arithmetic& how) {
    return {Part::widen(bits.real, how), Part::widen(bits.imag, how)};
  }
  DENSECOLL_ANYWHERE static Stored narrow(Total value, const Arithmetic& how) {
    return {Part::narrow(value.real, how), Part::narrow(value.imag, how)};
  }
};

// Whether a reduction in this format has a kernel for 16-byte words, besides one for elements.
template <class Format>
inline constexpr bool kHasVectors =
    std::is_same_v<Format, Float16> || std::is_same_v<Format, BFloat16> ||
    std::is_same_v<Format, Float32>;

// Calls `visit` with the format of a type that has arithmetic.
template <class Visit>
void with_format(Scalar scalar, Visit visit) {
  if (scalar == Scalar::kFloat16) return visit(Float16{});
  if (scalar == Scalar::kBFloat16) return visit(BFloat16{});
  if (scalar == Scalar::kFloat32) return visit(Float32{});
  if (scalar == Scalar::kFloat64) return visit(Float64{});
  if (scalar == Scalar::kComplex32) return visit(Complex<Float16>{});
  if (scalar == Scalar::kComplex64) return visit(Complex<Float32>{});
  if (scalar == Scalar::kComplex128) return visit(Complex<Float64>{});
  if (scalar > Scalar::kUInt64) return visit(Float8{});
  if (width(scalar) == 1) return visit(Integer<uint8_t>{});
  if (width(scalar) == 2) return visit(Integer<uint16_t>{});
  if (width(scalar) == 4) return visit(Integer<uint32_t>{});
  visit(Integer<uint64_t>{});
}

}  // namespace densecoll::cuda
