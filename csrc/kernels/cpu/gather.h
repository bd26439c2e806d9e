#pragma once

#include <algorithm>

#include "kernels/cpu/simd.h"
#include "layout/plan.h"

namespace densecoll::cpu {
namespace {

// Steps known at compile time (in elements; -1 for any) let the compiler vectorise the loop.
template <int Width, int From = -1, int To = -1>
DENSECOLL_INLINE void copy_elements(const std::byte* __restrict from, std::byte* __restrict to,
                                    Axis axis) {
  const int64_t from_step = From < 0 ? axis.from : From * Width;
  const int64_t to_step = To < 0 ? axis.to : To * Width;
  int64_t i = 0;
  if constexpr (From < 0) {
    for (; i + 4 <= axis.size; i += 4) {
      unrolled<4>([&](int64_t j) {
        std::memcpy(to + (i + j) * to_step, from + (i + j) * from_step, Width);
      });
    }
  }
  for (; i < axis.size; ++i) std::memcpy(to + i * to_step, from + i * from_step, Width);
}

template <int Width, int From = -1, int To = -1>
DENSECOLL_INLINE void copy_plane(const std::byte* from, std::byte* to, Axis inner, Axis next) {
  for (int64_t i = 0; i < next.size; ++i) {
    copy_elements<Width, From, To>(from + i * next.from, to + i * next.to, inner);
  }
}

// Moves one element at a time, in tiles where the two sides run along different axes.
template <int Width>
void gather(const Plan& plan, const std::byte* from, std::byte* to) {
  Axis inner = plan.inner;
  Axis next = plan.next;
  const auto planes = [&](auto copy) {
    for_each_plane(plan, [&](int64_t f, int64_t t) { copy(from + f, to + t, inner, next); });
  };
  const bool crosses = next.size > 1 && next.from != 0 && next.from < inner.from;
  const bool is_short = inner.size < 8 && next.size > inner.size;
  if (!crosses && !is_short) {
    if (inner.to == Width && inner.from == 0) return planes(copy_plane<Width, 0, 1>);
    if (inner.to == Width && inner.from == 2 * Width) return planes(copy_plane<Width, 2, 1>);
    return planes(copy_plane<Width>);
  }
  if (is_short) std::swap(inner, next);
  constexpr int64_t kLong = 128;
  constexpr int64_t kAcross = 256 / Width;
  const int64_t length = std::max(inner.from, inner.to) % 1024 == 0 ? kLong / 8 : kLong;
  planes([&](const std::byte* f, std::byte* t, Axis a, Axis b) {
    for (int64_t j = 0; j < b.size; j += kAcross) {
      for (int64_t i = 0; i < a.size; i += length) {
        copy_plane<Width>(f + i * a.from + j * b.from, t + i * a.to + j * b.to,
                          {std::min(length, a.size - i), a.from, a.to},
                          {std::min(kAcross, b.size - j), b.from, b.to});
      }
    }
  });
}

}  // namespace
}  // namespace densecoll::cpu
