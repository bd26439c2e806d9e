#pragma once

#include "kernels/cpu/gather.h"
#include "kernels/cpu/simd.h"
#include "kernels/cpu/transpose.h"
#include "layout/plan.h"

namespace densecoll::cpu {
namespace {

// The row length picks the loop once, since a call of memcpy costs more than a short row.
void copy_rows(const Plan& plan, const std::byte* from, std::byte* to) {
  const int64_t bytes = plan.inner.size * plan.width;
  const Axis rows = plan.next;
  const auto each_row = [&](auto copy_row) {
    for_each_plane(plan, [&](int64_t f, int64_t t) {
      for (int64_t row = 0; row < rows.size; ++row) {
        copy_row(from + f + row * rows.from, to + t + row * rows.to);
      }
    });
  };
  const auto short_rows = [&]<int Bytes>() {
    each_row([bytes](const std::byte* f, std::byte* t) { copy_ends<Bytes>(f, t, bytes); });
  };
  if (bytes <= 2) return short_rows.template operator()<1>();
  if (bytes <= 4) return short_rows.template operator()<2>();
  if (bytes <= 8) return short_rows.template operator()<4>();
  if (bytes <= 16) return short_rows.template operator()<8>();
  if (bytes <= 32) return short_rows.template operator()<16>();
  if (bytes > 32 << 10) {
    return each_row([bytes](const std::byte* f, std::byte* t) { std::memcpy(t, f, bytes); });
  }
  each_row([bytes](const std::byte* f, std::byte* t) {
    using Bytes = Vector<uint8_t>;
    constexpr int64_t kStep = sizeof(Bytes);
    for (int64_t i = 0; i < bytes - kStep; i += kStep) store(t + i, load<Bytes>(f + i));
    store(t + bytes - kStep, load<Bytes>(f + bytes - kStep));
  });
}

template <int Width>
void copy_strided(const Plan& plan, const std::byte* from, std::byte* to) {
  if constexpr (Width < kLaneBytes) {
    if (plan.kind == Plan::Kind::kTranspose) return transpose<Width>(plan, from, to);
  }
  gather<Width>(plan, from, to);
}

void copy(const Plan& plan, const std::byte* from, std::byte* to) {
  if (plan.kind == Plan::Kind::kRows) return copy_rows(plan, from, to);
  switch (plan.width) {
    case 1:
      return copy_strided<1>(plan, from, to);
    case 2:
      return copy_strided<2>(plan, from, to);
    case 4:
      return copy_strided<4>(plan, from, to);
    case 8:
      return copy_strided<8>(plan, from, to);
    default:
      return copy_strided<16>(plan, from, to);
  }
}

}  // namespace
}  // namespace densecoll::cpu
