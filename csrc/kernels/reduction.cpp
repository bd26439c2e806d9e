#include "kernels/reduction.h"

#include <array>

namespace densecoll {

int width(Scalar scalar) {
  static constexpr std::array kWidths{0, 1, 1, 2, 4, 8, 1, 2, 4, 8, 1,
                                      1, 1, 1, 1, 2, 2, 4, 8, 4, 8, 16};
  static_assert(kWidths.size() == static_cast<size_t>(Scalar::kComplex128) + 1);
  return kWidths[static_cast<size_t>(scalar)];
}

bool meaningful(Reduction reduction) {
  const Scalar scalar = reduction.scalar;
  if (scalar == Scalar::kOpaque) return false;
  const bool whole = scalar <= Scalar::kUInt64;
  switch (reduction.op) {
    case ReduceOp::kSum:
    case ReduceOp::kProduct:
      return true;
    case ReduceOp::kAvg:
      return scalar != Scalar::kBool;
    case ReduceOp::kMin:
    case ReduceOp::kMax:
      return scalar < Scalar::kComplex32;
    case ReduceOp::kAnd:
    case ReduceOp::kOr:
    case ReduceOp::kXor:
      return whole;
    case ReduceOp::kPremulSum:
      return !whole;
  }
  return false;
}

Reduction simplified(Reduction reduction) {
  const auto [scalar, op] = reduction;
  if (scalar == Scalar::kBool) {
    const bool any = op == ReduceOp::kSum || op == ReduceOp::kMax || op == ReduceOp::kOr;
    return {scalar, op == ReduceOp::kXor ? op : any ? ReduceOp::kOr : ReduceOp::kAnd};
  }
  if (op == ReduceOp::kProduct) return reduction;
  if (scalar == Scalar::kComplex32) return {Scalar::kFloat16, op};
  if (scalar == Scalar::kComplex64) return {Scalar::kFloat32, op};
  if (scalar == Scalar::kComplex128) return {Scalar::kFloat64, op};
  return reduction;
}

std::string_view name(ReduceOp op) {
  static constexpr std::array kNames{"SUM",  "AVG", "PRODUCT", "MIN",       "MAX",
                                     "BAND", "BOR", "BXOR",    "PREMUL_SUM"};
  const auto index = static_cast<size_t>(op);
  return index < kNames.size() ? kNames[index] : "an unknown operator";
}

}  // namespace densecoll
