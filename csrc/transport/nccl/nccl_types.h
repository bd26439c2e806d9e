#pragma once

// The types and reductions that torch's NCCL backend has.

#include "base/torch_versions.h"
#include "transport/c10d/torch_types.h"

namespace densecoll {

// Whether the backend takes tensors of this type in every torch. The others travel as bytes.
constexpr bool nccl_moves(Scalar scalar) {
  using enum Scalar;
  return (scalar >= kFloat16 && scalar <= kFloat64) || scalar == kBool || scalar == kInt8 ||
         scalar == kUInt8 || scalar == kInt32 || scalar == kInt64 || scalar == kFloat8E4M3 ||
         scalar == kFloat8E5M2;
}

// Whether NCCL computes this reduction correctly.
constexpr bool nccl_reduces(Reduction reduction) {
  using enum Scalar;
  const Scalar scalar = reduction.scalar;
  const bool floating = scalar >= kFloat16 && scalar <= kFloat64;
  switch (reduction.op) {
    case ReduceOp::kSum:
    case ReduceOp::kProduct:
    case ReduceOp::kMin:
    case ReduceOp::kMax:
      return nccl_moves(scalar) && scalar != kFloat8E4M3 && scalar != kFloat8E5M2;
    case ReduceOp::kAvg:
      return floating;  // An integer sum would wrap before it is divided.
    case ReduceOp::kPremulSum:
      return floating && (scalar != kBFloat16 || kNcclPremultipliesBFloat16);
    default:
      return false;
  }
}

}  // namespace densecoll
