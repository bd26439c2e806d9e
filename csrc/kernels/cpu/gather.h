#pragma once

#include <algorithm>

#include "kernels/cpu/simd.h"
#include "layout/plan.h"

namespace densecoll::cpu {
namespace {

// One stream of reads does not keep the memory busy, so a copy this large goes as four.
constexpr int64_t kManyStreamsBytes = 256 << 10;

// Steps known at compile time, in elements, let the compiler vectorise the loop.
template <int Width, int From>
DENSECOLL_INLINE void copy_stepped(const std::byte* __restrict from, std::byte* __restrict to,
                                   Axis axis) {
  for (int64_t i = 0; i < axis.size; ++i)
    std::memcpy(to + i * Width, from + i * From * Width, Width);
}

template <int Width>
DENSECOLL_INLINE void copy_line(const std::byte* from, std::byte* to, Axis axis) {
  int64_t left = axis.size;
  for (; left >= 4; left -= 4, from += 4 * axis.from, to += 4 * axis.to) {
    std::memcpy(to, from, Width);
    std::memcpy(to + axis.to, from + axis.from, Width);
    std::memcpy(to + 2 * axis.to, from + 2 * axis.from, Width);
    std::memcpy(to + 3 * axis.to, from + 3 * axis.from, Width);
  }
  for (; left > 0; --left, from += axis.from, to += axis.to) std::memcpy(to, from, Width);
}

template <int Width>
DENSECOLL_INLINE void copy_plane(const std::byte* from, std::byte* to, Axis inner, Axis next) {
  for (int64_t i = 0; i < next.size; ++i) {
    copy_line<Width>(from + i * next.from, to + i * next.to, inner);
  }
}

// Both sides run along `inner`. A long, dense line goes as four streams, by turns.
template <int Width, class CopyLine>
__attribute__((flatten)) void gather_lines(const Plan& plan, const std::byte* from, std::byte* to,
                                           CopyLine copy) {
  constexpr int64_t kPiece = 256 / Width;
  const Axis inner = plan.inner;
  const Axis next = plan.next;
  const bool streams =
      inner.size * Width >= kManyStreamsBytes && std::max(inner.from, inner.to) < 16;
  const int64_t quarter = streams ? inner.size / 4 / kPiece * kPiece : 0;
  for_each_plane(plan, [=](int64_t f, int64_t t) {
    for (int64_t line = 0; line < next.size; ++line, f += next.from, t += next.to) {
      const auto part = [=](int64_t first, int64_t size) {
        copy(from + f + first * inner.from, to + t + first * inner.to,
             {size, inner.from, inner.to});
      };
      for (int64_t first = 0; first < quarter; first += kPiece) {
        for (int stream = 0; stream < 4; ++stream) part(stream * quarter + first, kPiece);
      }
      part(4 * quarter, inner.size - 4 * quarter);
    }
  });
}

// Goes through a plane in tiles of `length` x `across` elements.
template <int Width>
__attribute__((flatten)) void gather_tiles(const Plan& plan, const std::byte* from, std::byte* to,
                                           Axis inner, Axis next, int64_t length, int64_t across) {
  if (inner.size <= length) {
    return for_each_plane(
        plan, [=](int64_t f, int64_t t) { copy_plane<Width>(from + f, to + t, inner, next); });
  }
  for_each_plane(plan, [=](int64_t f, int64_t t) {
    for (int64_t j = 0; j < next.size; j += across) {
      for (int64_t i = 0; i < inner.size; i += length) {
        copy_plane<Width>(from + f + i * inner.from + j * next.from,
                          to + t + i * inner.to + j * next.to,
                          {std::min(length, inner.size - i), inner.from, inner.to},
                          {std::min(across, next.size - j), next.from, next.to});
      }
    }
  });
}

// Moves one element at a time, in the destination's order as far as the cache allows.
template <int Width>
void gather(const Plan& plan, const std::byte* from, std::byte* to) {
  const Axis inner = plan.inner;
  const Axis next = plan.next;
  if (inner.size < 8 && inner.size * Width < 32 && next.size > inner.size) {
    return gather_tiles<Width>(plan, from, to, next, inner, 256, inner.size);
  }
  if (next.size > 1 && next.from != 0 && next.from < inner.from) {
    // Lines a large power of two apart compete for the same few places in the cache.
    const int64_t length = inner.from % 4096 == 0 ? 16 : 256;
    return gather_tiles<Width>(plan, from, to, inner, next, length, 1024 / Width);
  }
  const auto lines = [&](auto copy) { gather_lines<Width>(plan, from, to, copy); };
  using In = const std::byte*;
  if (inner.to == Width && inner.from == 0) {
    return lines([](In f, std::byte* t, Axis axis) { copy_stepped<Width, 0>(f, t, axis); });
  }
  if (inner.to == Width && inner.from == 2 * Width) {
    return lines([](In f, std::byte* t, Axis axis) { copy_stepped<Width, 2>(f, t, axis); });
  }
  lines([](In f, std::byte* t, Axis axis) { copy_line<Width>(f, t, axis); });
}

}  // namespace
}  // namespace densecoll::cpu
