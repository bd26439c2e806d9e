#pragma once

// The operators, on a thread's totals. They are chosen at run time, which keeps the kernels few and
// costs little: the choice is the same in every thread, and is made once for all of its totals.
// This code must be built without fused multiply-adds.

#include "kernels/cuda/formats.h"

namespace densecoll::cuda {

template <class Total>
inline constexpr bool kIsWhole =
    std::is_same_v<Total, uint64_t> || std::is_same_v<Total, __uint128_t>;

template <class Total, int Count, class Combine>
DENSECOLL_ANYWHERE void combine_each(Total (&totals)[Count], const Total (&values)[Count],
                                     Combine combine) {
  DENSECOLL_UNROLL
  for (int i = 0; i < Count; ++i) totals[i] = combine(totals[i], values[i]);
}

template <class Whole>
DENSECOLL_ANYWHERE bool negative(Whole value) {
  return value >> (8 * sizeof(Whole) - 1) != 0;
}

template <class Total, int Count>
DENSECOLL_ANYWHERE void combine(ReduceOp op, Total (&totals)[Count], const Total (&values)[Count]) {
  const auto each = [&](auto function) { combine_each(totals, values, function); };
  if (op == ReduceOp::kSum || op == ReduceOp::kAvg || op == ReduceOp::kPremulSum) {
    each([](Total a, Total b) { return a + b; });
  } else if (op == ReduceOp::kProduct) {
    each([](Total a, Total b) { return a * b; });
  } else if constexpr (kIsWhole<Total>) {
    if (op == ReduceOp::kMin || op == ReduceOp::kMax) {
      each([&](Total a, Total b) { return negative(a - b) == (op == ReduceOp::kMin) ? a : b; });
    } else if (op == ReduceOp::kAnd) {
      each([](Total a, Total b) { return a & b; });
    } else if (op == ReduceOp::kOr) {
      each([](Total a, Total b) { return a | b; });
    } else {
      each([](Total a, Total b) { return a ^ b; });
    }
  } else if (op == ReduceOp::kMin) {
    // A NaN in b fails both tests, and so is taken too. Of two zeros, the later one is.
    each([](Total a, Total b) { return a < b || a != a ? a : b; });
  } else {
    each([](Total a, Total b) { return a > b || a != a ? a : b; });
  }
}

template <class T, int Count>
DENSECOLL_ANYWHERE void combine(ReduceOp, Pair<T> (&totals)[Count],
                                const Pair<T> (&values)[Count]) {
  combine_each(totals, values, [](Pair<T> a, Pair<T> b) {
    return Pair<T>{a.real * b.real - a.imag * b.imag, a.real * b.imag + a.imag * b.real};
  });
}

// A true division, since multiplying by 1 / divisor would round differently. Whole numbers round
// towards zero.
template <class Total>
DENSECOLL_ANYWHERE Total divided(Total total, int32_t divisor) {
  if constexpr (std::is_floating_point_v<Total>) {
    return total / static_cast<Total>(divisor);
  } else if constexpr (sizeof(Total) == 8) {
    return static_cast<int64_t>(total) / divisor;
  } else {
    // A sum has under 96 bits, so two steps of long division do.
    const Total magnitude = negative(total) ? -total : total;
    const auto high = static_cast<uint64_t>(magnitude >> 32);
    const uint64_t high_quotient = high / divisor;
    const uint64_t low = (high - high_quotient * divisor) << 32 | static_cast<uint32_t>(magnitude);
    const uint64_t quotient = (high_quotient << 32) + low / divisor;
    return negative(total) ? -quotient : quotient;
  }
}

}  // namespace densecoll::cuda
