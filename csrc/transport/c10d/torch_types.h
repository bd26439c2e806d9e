#pragma once

#include <ATen/ops/from_blob.h>
#include <c10/core/ScalarType.h>

#include <algorithm>
#include <torch/csrc/distributed/c10d/Types.hpp>
#include <utility>

#include "kernels/reduction.h"

namespace densecoll {

// torch's names for our element types and operators.

inline constexpr std::pair<at::ScalarType, Scalar> kScalars[] = {
    {at::kBool, Scalar::kBool},
    {at::kChar, Scalar::kInt8},
    {at::kShort, Scalar::kInt16},
    {at::kInt, Scalar::kInt32},
    {at::kLong, Scalar::kInt64},
    {at::kByte, Scalar::kUInt8},
    {at::kUInt16, Scalar::kUInt16},
    {at::kUInt32, Scalar::kUInt32},
    {at::kUInt64, Scalar::kUInt64},
    {at::kFloat8_e4m3fn, Scalar::kFloat8E4M3},
    {at::kFloat8_e4m3fnuz, Scalar::kFloat8E4M3Uz},
    {at::kFloat8_e5m2, Scalar::kFloat8E5M2},
    {at::kFloat8_e5m2fnuz, Scalar::kFloat8E5M2Uz},
    {at::kFloat8_e8m0fnu, Scalar::kFloat8E8M0},
    {at::kHalf, Scalar::kFloat16},
    {at::kBFloat16, Scalar::kBFloat16},
    {at::kFloat, Scalar::kFloat32},
    {at::kDouble, Scalar::kFloat64},
    {at::kComplexHalf, Scalar::kComplex32},
    {at::kComplexFloat, Scalar::kComplex64},
    {at::kComplexDouble, Scalar::kComplex128},
};

inline constexpr std::pair<c10d::ReduceOp::RedOpType, ReduceOp> kReduceOps[] = {
    {c10d::ReduceOp::SUM, ReduceOp::kSum},
    {c10d::ReduceOp::AVG, ReduceOp::kAvg},
    {c10d::ReduceOp::PRODUCT, ReduceOp::kProduct},
    {c10d::ReduceOp::MIN, ReduceOp::kMin},
    {c10d::ReduceOp::MAX, ReduceOp::kMax},
    {c10d::ReduceOp::BAND, ReduceOp::kAnd},
    {c10d::ReduceOp::BOR, ReduceOp::kOr},
    {c10d::ReduceOp::BXOR, ReduceOp::kXor},
    {c10d::ReduceOp::PREMUL_SUM, ReduceOp::kPremulSum},
};

inline Scalar scalar_of(at::ScalarType type) {
  const auto found = std::ranges::find(kScalars, type, [](auto pair) { return pair.first; });
  return found == std::end(kScalars) ? Scalar::kOpaque : found->second;
}

// The scalar must not be opaque.
inline at::ScalarType torch_type(Scalar scalar) {
  return std::ranges::find(kScalars, scalar, [](auto pair) { return pair.second; })->first;
}

inline c10d::ReduceOp torch_op(ReduceOp ours, double factor) {
  c10d::ReduceOp op;
  op.op_ = std::ranges::find(kReduceOps, ours, [](auto pair) { return pair.second; })->first;
  if (ours == ReduceOp::kPremulSum) {
    op.supplement_ = c10::make_intrusive<c10d::NCCLPreMulSumSupplement>(factor);
  }
  return op;
}

// A contiguous tensor over memory that it does not own, so that torch's backends keep nothing
// alive. Its storage starts at `allocation`, since torch calls record_stream on a message's
// storage, which under backend:cudaMallocAsync asserts on any other address.
inline at::Tensor borrow(const std::byte* data, at::IntArrayRef sizes, at::ScalarType type,
                         c10::Device device, const std::byte* allocation) {
  // Naming the device spares torch from asking the driver where the pointer is.
  return at::for_blob(const_cast<std::byte*>(allocation), sizes)
      .storage_offset((data - allocation) / c10::elementSize(type))
      .options(at::TensorOptions(device).dtype(type))
      .target_device(device)
      .make_tensor();
}

}  // namespace densecoll
