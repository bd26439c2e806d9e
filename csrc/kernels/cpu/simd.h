#pragma once

// Vector operations that are the same source for every instruction set.

#include <type_traits>
#include <utility>

#include "kernels/cpu/isa.h"

namespace densecoll::cpu {
namespace {

constexpr int kVectorBytes = kLanes * kLaneBytes;

template <class T, int N = kVectorBytes / sizeof(T)>
using Vector = typename VectorOf<T, N>::type;

template <int Width>
using Word = std::conditional_t<
    Width == 1, uint8_t,
    std::conditional_t<Width == 2, uint16_t, std::conditional_t<Width == 4, uint32_t, uint64_t>>>;

// Calls body(0), ..., body(N - 1) with constant arguments, which keeps arrays in registers.
template <int N, class Body>
DENSECOLL_INLINE void unrolled(Body body) {
  [&]<int... I>(std::integer_sequence<int, I...>) __attribute__((always_inline)) {
    (body(std::integral_constant<int, I>{}), ...);
  }(std::make_integer_sequence<int, N>{});
}

// Alternates the elements of the low (Half 0) or the high half of each lane of a and b.
template <int Width, int Half, class V>
DENSECOLL_INLINE V interleave(V a, V b) {
  constexpr int kCount = sizeof(V) / Width;
  constexpr int kPerLane = kLaneBytes / Width;
  using Words = Vector<Word<Width>, kCount>;
  constexpr auto pick = [](int i) {
    return i / kPerLane * kPerLane + Half * kPerLane / 2 + i % kPerLane / 2 + i % 2 * kCount;
  };
  return [&]<int... I>(std::integer_sequence<int, I...>) __attribute__((always_inline)) {
#ifdef __clang__
    return V(__builtin_shufflevector(Words(a), Words(b), pick(I)...));
#else
    return V(__builtin_shuffle(Words(a), Words(b), Words{Word<Width>(pick(I))...}));
#endif
  }(std::make_integer_sequence<int, kCount>{});
}

// Transposes the elements in each lane of N registers, by log2(N) perfect shuffles. Where a lane
// has more than N elements, it ends up with several columns, one after another.
template <int Width, class V, int N>
DENSECOLL_INLINE void transpose_lanes(V (&tile)[N]) {
  unrolled<__builtin_ctz(N)>([&](int) __attribute__((always_inline)) {
    V mixed[N];
    unrolled<N / 2>([&](int i) {
      mixed[2 * i] = interleave<Width, 0>(tile[i], tile[i + N / 2]);
      mixed[2 * i + 1] = interleave<Width, 1>(tile[i], tile[i + N / 2]);
    });
    unrolled<N>([&](int i) { tile[i] = mixed[i]; });
  });
}

// These two take the widest register, or a single lane.
template <int Lanes>
DENSECOLL_INLINE Register<Lanes> load_lanes(const std::byte* from, [[maybe_unused]] int64_t gap) {
  if constexpr (Lanes == 1) {
    return load<Lane>(from);
  } else {
    return gather_lanes(from, gap);
  }
}

template <int Index, class V>
DENSECOLL_INLINE Lane lane(V value) {
  if constexpr (sizeof(V) == kLaneBytes) {
    return value;
  } else {
    return extract_lane<Index>(value);
  }
}

// Adds as integers, since a prefetch may lie beyond the end of the memory.
DENSECOLL_INLINE void prefetch(const std::byte* base, int64_t offset) {
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(base) + offset));
}

// Copies from Bytes to 2 * Bytes bytes in two moves, which may overlap.
template <int Bytes>
DENSECOLL_INLINE void copy_ends(const std::byte* from, std::byte* to, int64_t bytes) {
  std::memcpy(to, from, Bytes);
  std::memcpy(to + bytes - Bytes, from + bytes - Bytes, Bytes);
}

// Copies less than a cache line, without a call.
DENSECOLL_INLINE void copy_short(const std::byte* from, std::byte* to, int64_t bytes) {
  if (bytes >= 32) return copy_ends<32>(from, to, bytes);
  if (bytes >= 16) return copy_ends<16>(from, to, bytes);
  if (bytes >= 8) return copy_ends<8>(from, to, bytes);
  if (bytes >= 4) return copy_ends<4>(from, to, bytes);
  if (bytes >= 2) return copy_ends<2>(from, to, bytes);
  if (bytes == 1) *to = *from;
}

// Copies at least a cache line, and writes the whole lines with non-temporal stores, which saves
// reading them first. The caller ends with stream_fence().
DENSECOLL_INLINE void stream(const std::byte* from, std::byte* to, int64_t bytes) {
  int64_t done = -reinterpret_cast<uintptr_t>(to) % kLineBytes;
  if (done > 0) copy_short(from, to, done);
  for (; done + kLineBytes <= bytes; done += kLineBytes) stream_line(from + done, to + done);
  if (done < bytes) copy_short(from + done, to + done, bytes - done);
}

}  // namespace
}  // namespace densecoll::cpu
