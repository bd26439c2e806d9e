#pragma once

#include <cstdint>
#include <string_view>

namespace densecoll {

// What an element means to a reduction. Copies know only its width.
enum class Scalar : uint8_t {
  kOpaque,  // Moves, but has no arithmetic.
  kBool,
  kInt8,
  kInt16,
  kInt32,
  kInt64,
  kUInt8,
  kUInt16,
  kUInt32,
  kUInt64,
  kFloat8E4M3,
  kFloat8E4M3Uz,
  kFloat8E5M2,
  kFloat8E5M2Uz,
  kFloat8E8M0,
  kFloat16,
  kBFloat16,
  kFloat32,
  kFloat64,
  kComplex32,
  kComplex64,
  kComplex128,
};

enum class ReduceOp : uint8_t { kSum, kAvg, kProduct, kMin, kMax, kAnd, kOr, kXor, kPremulSum };

struct Reduction {
  Scalar scalar = Scalar::kOpaque;
  ReduceOp op = ReduceOp::kSum;
};

constexpr bool is_half(Scalar scalar) {
  return scalar == Scalar::kFloat16 || scalar == Scalar::kBFloat16;
}

// Bytes of an element, or 0 for kOpaque.
int width(Scalar scalar);

// Whether the operator means something on the element type. Kernels cover exactly these.
bool meaningful(Reduction reduction);

// Restates a reduction as one with the same bits that needs no loop of its own.
Reduction simplified(Reduction reduction);

// The operator's name in torch.distributed.ReduceOp.
std::string_view name(ReduceOp op);

}  // namespace densecoll
