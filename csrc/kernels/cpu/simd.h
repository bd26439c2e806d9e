#pragma once

// This header, and those that include it, are compiled once per instruction set. All they define
// is in an unnamed namespace, so that the linker cannot swap one set's code for another's.

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>

#ifdef __AVX2__
#include <immintrin.h>
#endif

#define DENSECOLL_INLINE inline __attribute__((always_inline))

namespace densecoll::cpu {
namespace {

#ifdef __AVX2__
constexpr int kVectorBytes = 32;
#else
constexpr int kVectorBytes = 16;  // SSE2, NEON and VSX all have these.
#endif
constexpr int kLaneBytes = 16;
constexpr int kLineBytes = 64;

template <class T, int N>
struct VectorOf {
  typedef T type __attribute__((vector_size(N * sizeof(T))));
};
template <class T, int N = kVectorBytes / sizeof(T)>
using Vector = typename VectorOf<T, N>::type;

template <int Width>
using Word = std::conditional_t<
    Width == 1, uint8_t,
    std::conditional_t<Width == 2, uint16_t, std::conditional_t<Width == 4, uint32_t, uint64_t>>>;

template <class T>
DENSECOLL_INLINE T load(const std::byte* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
DENSECOLL_INLINE void store(std::byte* to, T value) {
  std::memcpy(to, &value, sizeof value);
}

// Calls body(0), ..., body(N - 1) with constant arguments, which keeps arrays in registers.
template <int N, class Body>
DENSECOLL_INLINE void unrolled(Body body) {
  [&]<int... I>(std::integer_sequence<int, I...>) __attribute__((always_inline)) {
    (body(std::integral_constant<int, I>{}), ...);
  }(std::make_integer_sequence<int, N>{});
}

// A register of 16-byte lanes. Shuffles stay inside a lane, where every processor makes them cheap.
template <int Lanes>
using Register = Vector<uint64_t, 2 * Lanes>;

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

// Fills a register from lanes that lie `gap` bytes apart.
template <int Lanes>
DENSECOLL_INLINE Register<Lanes> load_lanes(const std::byte* from, [[maybe_unused]] int64_t gap) {
#ifdef __AVX2__
  if constexpr (Lanes == 2) {
    return Register<2>(_mm256_set_m128i(load<__m128i>(from + gap), load<__m128i>(from)));
  } else
#endif
    return load<Register<1>>(from);
}

template <int Index, class V>
DENSECOLL_INLINE Register<1> lane(V value) {
#ifdef __AVX2__
  if constexpr (sizeof(V) == 2 * kLaneBytes) {
    return Register<1>(_mm256_extracti128_si256(__m256i(value), Index));
  } else
#endif
    return value;
}

// Copies from Bytes to 2 * Bytes bytes in two moves, which may overlap.
template <int Bytes>
DENSECOLL_INLINE void copy_ends(const std::byte* from, std::byte* to, int64_t bytes) {
  std::memcpy(to, from, Bytes);
  std::memcpy(to + bytes - Bytes, from + bytes - Bytes, Bytes);
}

}  // namespace
}  // namespace densecoll::cpu
