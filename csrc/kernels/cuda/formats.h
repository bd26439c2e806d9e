#pragma once

// A *format* says how a Stored element becomes the Total in which it is combined, and how that is
// rounded back. Each gives the bits that the CPU's kernels give, but for NaNs' signs and payloads.

#ifdef __CUDACC__
#include <cuda_fp16.h>
#endif

#include <type_traits>

#include "kernels/cuda/table.h"

namespace densecoll::cuda {

inline constexpr uint32_t kFloatInfinity = 0x7F800000;
inline constexpr uint32_t kFloatNan = 0x7FC00000;

DENSECOLL_ANYWHERE float widen_minifloat(uint32_t bits, int sign_bit, Minifloat type) {
  const uint32_t code = bits & ((1u << sign_bit) - 1);
  // Scaling gets subnormals right too, since float32's own are kept.
  const float scaled = same_bits<float>(code << (23 - type.mantissa_bits)) *
                       same_bits<float>((254u - type.bias) << 23);
  uint32_t wide = same_bits<uint32_t>(scaled);
  if (code > type.largest) wide = code == type.infinity ? kFloatInfinity : kFloatNan;
  if (bits == type.nan) wide = kFloatNan;
  return same_bits<float>(wide | bits >> sign_bit << 31);
}

// To the nearest, and to the even code at a tie.
DENSECOLL_ANYWHERE uint32_t narrow_minifloat(float value, int sign_bit, Minifloat type) {
  const uint32_t bits = same_bits<uint32_t>(value);
  const uint32_t magnitude = bits & 0x7FFFFFFF;
  const int dropped = 23 - type.mantissa_bits;
  const uint32_t least_normal = (128u - type.bias) << 23;
  uint32_t code;
  if (magnitude < least_normal) {
    // The last place of this number is the type's least subnormal, so adding it does the rounding.
    const uint32_t anchor = least_normal + (dropped << 23);
    code = same_bits<uint32_t>(same_bits<float>(magnitude) + same_bits<float>(anchor)) - anchor;
  } else {
    const uint32_t rebiased = magnitude - least_normal + (1u << 23);
    code = (rebiased + (1u << (dropped - 1)) - 1 + (rebiased >> dropped & 1)) >> dropped;
  }
  if (code > type.largest) code = magnitude > kFloatInfinity ? type.nan : type.overflow;
  const uint32_t with_sign = code | bits >> 31 << sign_bit;
  return code == 0 && with_sign == type.nan ? 0 : with_sign;
}

// All five kinds, told apart at run time.
struct Float8 {
  using Stored = uint8_t;
  using Total = float;

  DENSECOLL_ANYWHERE static float widen(Stored bits, const Arithmetic& how) {
    if (how.reduction.scalar != Scalar::kFloat8E8M0) return widen_minifloat(bits, 7, how.float8);
    // A bare exponent. Its least value, 2^-127, is subnormal in float32.
    return same_bits<float>(bits == 0 ? 1u << 22 : bits == 0xFF ? kFloatNan : uint32_t{bits} << 23);
  }
  DENSECOLL_ANYWHERE static Stored narrow(float value, const Arithmetic& how) {
    if (how.reduction.scalar != Scalar::kFloat8E8M0) return narrow_minifloat(value, 7, how.float8);
    const uint32_t magnitude = same_bits<uint32_t>(value) & 0x7FFFFFFF;
    return magnitude <= 1u << 22 ? 0 : least((magnitude + (1u << 22)) >> 23, 0xFFu);
  }
};

struct Float16 {
  using Stored = uint16_t;
  using Total = float;

#ifdef __CUDA_ARCH__
  DENSECOLL_ANYWHERE static float widen(Stored bits, const Arithmetic&) {
    return __half2float(__ushort_as_half(bits));
  }
  DENSECOLL_ANYWHERE static Stored narrow(float value, const Arithmetic&) {
    return __half_as_ushort(__float2half_rn(value));
  }
#else
  static constexpr Minifloat kType{10, 15, 0x7BFF, 0x7C00, 0x7E00, 0x7C00};
  DENSECOLL_ANYWHERE static float widen(Stored bits, const Arithmetic&) {
    return widen_minifloat(bits, 15, kType);
  }
  DENSECOLL_ANYWHERE static Stored narrow(float value, const Arithmetic&) {
    return narrow_minifloat(value, 15, kType);
  }
#endif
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

}  // namespace densecoll::cuda
