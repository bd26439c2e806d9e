#pragma once

#include <c10/core/ScalarType.h>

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

}  // namespace densecoll
