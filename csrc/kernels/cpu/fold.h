#pragma once

// The loop of every reduction. A *format* says how kBytes of memory become a Wide value, which is
// a vector or a scalar of Number, and how that is rounded back. A format that has kParts makes
// two such values of its kBytes.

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

// The format of one element at a time.
template <class Stored, class Total>
struct Widened {
  using Number = Total;
  using Wide = Total;
  static constexpr int kBytes = sizeof(Stored);
  static Wide widen(const std::byte* from) { return static_cast<Total>(load<Stored>(from)); }
  static void narrow(std::byte* to, Wide value) { store(to, static_cast<Stored>(value)); }
};

template <class Format>
constexpr bool kPaired = requires { Format::kParts; };

// Folds Count times the format's kBytes, which `locate` finds for each source. It reads every
// source before it writes, so `to` may be one of them.
template <class Format, class To, ReduceOp Op, int Count, class Locate>
DENSECOLL_INLINE void fold_values(const Sources& sources, Locate locate, std::byte* to) {
  using Number = typename Format::Number;
  constexpr int kValues = kPaired<Format> ? 2 * Count : Count;
  const auto operand = [&](size_t source, const std::byte* from, int i) {
    typename Format::Wide value;
    if constexpr (kPaired<Format>) {
      value = Format::widen(from + i / 2 * Format::kBytes, i % 2);
    } else {
      value = Format::widen(from + i * Format::kBytes);
    }
    if constexpr (Op == ReduceOp::kPremulSum) value *= static_cast<Number>(sources.factors[source]);
    return value;
  };
  typename Format::Wide totals[kValues];
  const std::byte* from = locate(sources.data[0]);
  unrolled<kValues>([&](int i) { totals[i] = operand(0, from, i); });
  for (size_t source = 1; source < sources.data.size(); ++source) {
    from = locate(sources.data[source]);
    unrolled<kValues>([&](int i) { totals[i] = combine<Op>(totals[i], operand(source, from, i)); });
  }
  // Multiplying by 1 / divisor would round differently.
  if constexpr (Op == ReduceOp::kAvg) {
    unrolled<kValues>([&](int i) { totals[i] /= static_cast<Number>(sources.divisor); });
  }
  unrolled<Count>([&](int i) {
    if constexpr (kPaired<To>) {
      To::narrow(to + i * To::kBytes, totals[2 * i], totals[2 * i + 1]);
    } else {
      To::narrow(to + i * To::kBytes, totals[i]);
    }
  });
}

// `To` is a format with the same Wide as `Format`.
template <class Format, class To, ReduceOp Op>
__attribute__((flatten)) void fold(const Sources& shared, int64_t offset, std::byte* to,
                                   int64_t bytes) {
  constexpr int64_t kBytes = To::kBytes;
  const auto in_sources = [](uint64_t bytes) {
    return Format::kBytes == kBytes ? bytes : bytes * Format::kBytes / kBytes;
  };
  const Sources sources = shared;  // Stores to `to` cannot alias a local.
  int64_t done = 0;
  const auto in_place = [&](const std::byte* source) { return source + in_sources(offset + done); };
  constexpr bool kVector = sizeof(typename Format::Wide) > sizeof(typename Format::Number);
  if constexpr (kVector) {
    constexpr int kCount = kPaired<Format> ? 2 : 4;
    for (; done + kCount * kBytes <= bytes; done += kCount * kBytes) {
      fold_values<Format, To, Op, kCount>(sources, in_place, to + done);
    }
  }
  // One loop takes the last whole values and the partial one, which keeps the code small.
  std::byte padded[kBytes > Format::kBytes ? kBytes : Format::kBytes] = {};
  for (; done < bytes; done += kBytes) {
    const size_t rest = bytes - done;
    const bool whole = !kVector || rest >= kBytes;
    const auto locate = [&](const std::byte* source) -> const std::byte* {
      if (whole) return in_place(source);
      std::memcpy(padded, in_place(source), in_sources(rest));
      return padded;
    };
    fold_values<Format, To, Op, 1>(sources, locate, whole ? to + done : padded);
    if (!whole) std::memcpy(to + done, padded, rest);
  }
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
