#include <c10/util/Float8_e4m3fn.h>
#include <c10/util/Float8_e4m3fnuz.h>
#include <c10/util/Float8_e5m2.h>
#include <c10/util/Float8_e5m2fnuz.h>
#include <c10/util/Float8_e8m0fnu.h>
#include <c10/util/Half.h>

#include <stdexcept>

#include "kernels/cpu/fold.h"

namespace densecoll::cpu {
namespace {

// The textbook product, as torch computes it. std::complex treats infinities differently.
template <class T>
struct Pair {
  T real;
  T imag;
  Pair operator*(Pair other) const {
    return {real * other.real - imag * other.imag, real * other.imag + imag * other.real};
  }
};

template <class Stored, class Total>
struct Complex {
  using Part = Widened<Stored, Total>;
  using Number = Pair<Total>;
  using Wide = Number;
  static constexpr int kBytes = 2 * Part::kBytes;
  static Wide widen(const std::byte* from) {
    return {Part::widen(from), Part::widen(from + Part::kBytes)};
  }
  static void narrow(std::byte* to, Wide value) {
    Part::narrow(to, value.real);
    Part::narrow(to + Part::kBytes, value.imag);
  }
};

template <class Stored>
Fold float8_fold(ReduceOp op, Conversion conversion) {
  using Narrow = Widened<Stored, float>;
  using Wide = Widened<float, float>;
  if (conversion == Conversion::kNone) return floating_fold<Narrow>(op);
  if (conversion == Conversion::kToFloat32) return floating_fold<Narrow, Wide>(op);
  return converting_fold_among<Wide, Narrow, ReduceOp::kSum, ReduceOp::kAvg>(op);
}

Fold find(Scalar scalar, ReduceOp op, Conversion conversion) {
  switch (scalar) {
    case Scalar::kFloat8E4M3:
      return float8_fold<c10::Float8_e4m3fn>(op, conversion);
    case Scalar::kFloat8E4M3Uz:
      return float8_fold<c10::Float8_e4m3fnuz>(op, conversion);
    case Scalar::kFloat8E5M2:
      return float8_fold<c10::Float8_e5m2>(op, conversion);
    case Scalar::kFloat8E5M2Uz:
      return float8_fold<c10::Float8_e5m2fnuz>(op, conversion);
    case Scalar::kFloat8E8M0:
      return float8_fold<c10::Float8_e8m0fnu>(op, conversion);
    case Scalar::kComplex32:
      return fold_among<Complex<c10::Half, float>, ReduceOp::kProduct>(op);
    case Scalar::kComplex64:
      return fold_among<Complex<float, float>, ReduceOp::kProduct>(op);
    case Scalar::kComplex128:
      return fold_among<Complex<double, double>, ReduceOp::kProduct>(op);
    default:
      return nullptr;
  }
}

}  // namespace

Fold scalar_fold(Reduction reduction, Conversion conversion) {
  if (const Fold found = find(reduction.scalar, reduction.op, conversion)) return found;
  throw std::logic_error("densecoll: no kernel for a reduction that passed the checks");
}

}  // namespace densecoll::cpu
