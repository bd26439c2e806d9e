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

Fold find(Scalar scalar, ReduceOp op) {
  switch (scalar) {
    case Scalar::kFloat8E4M3:
      return floating_fold<Widened<c10::Float8_e4m3fn, float>>(op);
    case Scalar::kFloat8E4M3Uz:
      return floating_fold<Widened<c10::Float8_e4m3fnuz, float>>(op);
    case Scalar::kFloat8E5M2:
      return floating_fold<Widened<c10::Float8_e5m2, float>>(op);
    case Scalar::kFloat8E5M2Uz:
      return floating_fold<Widened<c10::Float8_e5m2fnuz, float>>(op);
    case Scalar::kFloat8E8M0:
      return floating_fold<Widened<c10::Float8_e8m0fnu, float>>(op);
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

Fold scalar_fold(Reduction reduction) {
  if (const Fold found = find(reduction.scalar, reduction.op)) return found;
  throw std::logic_error("densecoll: no kernel for a reduction that passed the checks");
}

}  // namespace densecoll::cpu
