#pragma once

// The loop of every reduction. A *format* says how kBytes of memory become a Wide value, which is
// a vector or a scalar of Number, and how that is rounded back.

#include "kernels/cpu/loops.h"
#include "kernels/cpu/simd.h"

namespace densecoll::cpu {
namespace {

template <ReduceOp Op, class Wide>
DENSECOLL_INLINE Wide combine(Wide a, Wide b) {
  if constexpr (Op == ReduceOp::kProduct) {
    return a * b;
  } else if constexpr (Op == ReduceOp::kMin) {
    return ((a < b) | (a != a)) ? a : b;  // A NaN in b fails both tests, and so is taken too.
  } else if constexpr (Op == ReduceOp::kMax) {
    return ((a > b) | (a != a)) ? a : b;
  } else if constexpr (Op == ReduceOp::kAnd) {
    return a & b;
  } else if constexpr (Op == ReduceOp::kOr) {
    return a | b;
  } else if constexpr (Op == ReduceOp::kXor) {
    return a ^ b;
  } else {
    return a + b;
  }
}

// Folds Count values. It reads every source before it writes, so `to` may be one of them.
template <class Format, ReduceOp Op, int Count, class Read, class Write>
DENSECOLL_INLINE void fold_values(const Sources& sources, Read read, Write write) {
  using Number = typename Format::Number;
  const auto operand = [&](size_t source, int i) {
    const typename Format::Wide value = read(sources.data[source], i);
    if constexpr (Op == ReduceOp::kPremulSum) {
      return value * static_cast<Number>(sources.factors[source]);
    } else {
      return value;
    }
  };
  typename Format::Wide totals[Count];
  unrolled<Count>([&](int i) { totals[i] = operand(0, i); });
  for (size_t source = 1; source < sources.data.size(); ++source) {
    unrolled<Count>([&](int i) { totals[i] = combine<Op>(totals[i], operand(source, i)); });
  }
  unrolled<Count>([&](int i) {
    // Multiplying by 1 / divisor would round differently.
    if constexpr (Op == ReduceOp::kAvg) totals[i] /= static_cast<Number>(sources.divisor);
    write(totals[i], i);
  });
}

// `To` is a format with the same Wide as `Format`.
template <class Format, class To, ReduceOp Op>
__attribute__((flatten)) void fold(const Sources& shared, int64_t offset, std::byte* to,
                                   int64_t bytes) {
  using Wide = typename Format::Wide;
  constexpr int64_t kBytes = To::kBytes;
  const auto in_sources = [](uint64_t bytes) {
    return Format::kBytes == kBytes ? bytes : bytes * Format::kBytes / kBytes;
  };
  const Sources sources = shared;  // Stores to `to` cannot alias a local.
  int64_t done = 0;
  const auto read = [&](const std::byte* source, int i) {
    return Format::widen(source + in_sources(offset + done) + i * Format::kBytes);
  };
  const auto write = [&](Wide value, int i) { To::narrow(to + done + i * kBytes, value); };
  if constexpr (sizeof(Wide) > sizeof(typename Format::Number)) {
    for (; done + 4 * kBytes <= bytes; done += 4 * kBytes) {
      fold_values<Format, Op, 4>(sources, read, write);
    }
  }
  for (; done + kBytes <= bytes; done += kBytes) fold_values<Format, Op, 1>(sources, read, write);
  const size_t rest = static_cast<size_t>(bytes) % kBytes;
  if (rest == 0) return;

  std::byte padded[kBytes > Format::kBytes ? kBytes : Format::kBytes] = {};
  fold_values<Format, Op, 1>(
      sources,
      [&](const std::byte* source, int) {
        std::memcpy(padded, source + in_sources(offset + done), in_sources(rest));
        return Format::widen(padded);
      },
      [&](Wide value, int) { To::narrow(padded, value); });
  std::memcpy(to + done, padded, rest);
}

// The fold for `op` if that is one of Ops, or null.
template <class Format, class To, ReduceOp... Ops>
Fold converting_fold_among(ReduceOp op) {
  Fold found = nullptr;
  ((found = op == Ops ? fold<Format, To, Ops> : found), ...);
  return found;
}

template <class Format, ReduceOp... Ops>
Fold fold_among(ReduceOp op) {
  return converting_fold_among<Format, Format, Ops...>(op);
}

template <class Format, class To = Format>
Fold floating_fold(ReduceOp op) {
  using enum ReduceOp;
  return converting_fold_among<Format, To, kSum, kAvg, kProduct, kMin, kMax, kPremulSum>(op);
}

}  // namespace
}  // namespace densecoll::cpu
