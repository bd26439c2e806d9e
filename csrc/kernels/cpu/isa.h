#pragma once

// All that differs between instruction sets: the width of a vector, and the few operations that the
// compiler's vector types cannot express, or for which it generates slow code.
//
// This header, and those that include it, are compiled once per instruction set. All they define
// is in an unnamed namespace, so that the linker cannot swap one set's code for another's.

#include <cstddef>
#include <cstdint>
#include <cstring>

#if defined(__AVX512BW__) || (defined(__AVX2__) && defined(__F16C__))
#include <immintrin.h>
#elif defined(DENSECOLL_NEON)
#include <arm_neon.h>
#else
#include <c10/util/Half.h>
#endif

#define DENSECOLL_INLINE inline __attribute__((always_inline))

namespace densecoll::cpu {
namespace {

constexpr int kLaneBytes = 16;
constexpr int kLineBytes = 64;

template <class T, int N>
struct VectorOf {
  typedef T type __attribute__((vector_size(N * sizeof(T))));
};

// A register of 16-byte lanes. Shuffles stay inside a lane, where every processor makes them cheap.
template <int Lanes>
using Register = typename VectorOf<uint64_t, 2 * Lanes>::type;
using Lane = Register<1>;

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

// Each instruction set defines these:
//   kLanes                      The lanes of its widest register.
//   gather_lanes(from, gap)     Fills that register from lanes that lie `gap` bytes apart.
//   extract_lane<Index>(value)
//   load_float16(from)          Converts as many values as fill that register as float32.
//   store_float16(to, floats)   The reverse, rounded to nearest even.
//   load_extended(from)         Zero-extends 16-bit integers to 32 bits.
//   kStreams                    Whether it has non-temporal stores.
//   stream_line(from, to)       Copies 64 bytes to an aligned address with those.
//   stream_fence()              Orders them before later stores.

#if defined(__AVX512BW__)

// The masked forms compile to the same instructions. GCC 12 warns about its own unmasked ones.
constexpr int kLanes = 4;
constexpr bool kStreams = true;

DENSECOLL_INLINE Register<4> gather_lanes(const std::byte* from, int64_t gap) {
  __m512i lanes = _mm512_castsi128_si512(load<__m128i>(from));
  lanes = _mm512_mask_broadcast_i32x4(lanes, 0x00F0, load<__m128i>(from + gap));
  lanes = _mm512_mask_broadcast_i32x4(lanes, 0x0F00, load<__m128i>(from + 2 * gap));
  return Register<4>(_mm512_mask_broadcast_i32x4(lanes, 0xF000, load<__m128i>(from + 3 * gap)));
}
template <int Index>
DENSECOLL_INLINE Lane extract_lane(Register<4> value) {
  return Lane(_mm512_maskz_extracti32x4_epi32(0xFF, __m512i(value), Index));
}
DENSECOLL_INLINE __m512 load_float16(const std::byte* from) {
  return _mm512_maskz_cvtph_ps(0xFFFF, load<__m256i>(from));
}
DENSECOLL_INLINE void store_float16(std::byte* to, __m512 floats) {
  store(to, _mm512_maskz_cvtps_ph(0xFFFF, floats, _MM_FROUND_TO_NEAREST_INT));
}
DENSECOLL_INLINE __m512i load_extended(const std::byte* from) {
  return _mm512_maskz_cvtepu16_epi32(0xFFFF, load<__m256i>(from));
}
DENSECOLL_INLINE void stream_line(const std::byte* from, std::byte* to) {
  _mm512_stream_si512(reinterpret_cast<__m512i*>(to), load<__m512i>(from));
}
DENSECOLL_INLINE void stream_fence() {
  _mm_sfence();
}

#elif defined(__AVX2__) && defined(__F16C__)

constexpr int kLanes = 2;
constexpr bool kStreams = true;

DENSECOLL_INLINE Register<2> gather_lanes(const std::byte* from, int64_t gap) {
  return Register<2>(_mm256_set_m128i(load<__m128i>(from + gap), load<__m128i>(from)));
}
template <int Index>
DENSECOLL_INLINE Lane extract_lane(Register<2> value) {
  return Lane(_mm256_extracti128_si256(__m256i(value), Index));
}
DENSECOLL_INLINE __m256 load_float16(const std::byte* from) {
  return _mm256_cvtph_ps(load<__m128i>(from));
}
DENSECOLL_INLINE void store_float16(std::byte* to, __m256 floats) {
  store(to, _mm256_cvtps_ph(floats, _MM_FROUND_TO_NEAREST_INT));
}
DENSECOLL_INLINE __m256i load_extended(const std::byte* from) {
  return _mm256_cvtepu16_epi32(load<__m128i>(from));
}
DENSECOLL_INLINE void stream_line(const std::byte* from, std::byte* to) {
  const __m256i first = load<__m256i>(from), second = load<__m256i>(from + 32);
  _mm256_stream_si256(reinterpret_cast<__m256i*>(to), first);
  _mm256_stream_si256(reinterpret_cast<__m256i*>(to + 32), second);
}
DENSECOLL_INLINE void stream_fence() {
  _mm_sfence();
}

#else  // One lane, which SSE2, NEON and VSX all have.

constexpr int kLanes = 1;

DENSECOLL_INLINE Lane gather_lanes(const std::byte* from, int64_t) {
  return load<Lane>(from);
}
template <int Index>
DENSECOLL_INLINE Lane extract_lane(Lane value) {
  return value;
}

#ifdef DENSECOLL_NEON

constexpr bool kStreams = true;

DENSECOLL_INLINE float32x4_t load_float16(const std::byte* from) {
  return vcvt_f32_f16(load<float16x4_t>(from));
}
DENSECOLL_INLINE void store_float16(std::byte* to, float32x4_t floats) {
  store(to, vcvt_f16_f32(floats));
}
DENSECOLL_INLINE uint32x4_t load_extended(const std::byte* from) {
  return vmovl_u16(load<uint16x4_t>(from));
}
DENSECOLL_INLINE void stream_line(const std::byte* from, std::byte* to) {
  for (int i = 0; i < kLineBytes; i += 32) {
    asm("stnp %q1, %q2, %0"  // This instruction has no intrinsic.
        : "=Q"(*reinterpret_cast<std::byte(*)[32]>(to + i))
        : "w"(load<Lane>(from + i)), "w"(load<Lane>(from + i + 16)));
  }
}

#else

constexpr bool kStreams = false;

DENSECOLL_INLINE VectorOf<float, 4>::type load_float16(const std::byte* from) {
  VectorOf<float, 4>::type floats = {};
  for (int i = 0; i < 4; ++i) floats[i] = load<c10::Half>(from + 2 * i);
  return floats;
}
DENSECOLL_INLINE void store_float16(std::byte* to, VectorOf<float, 4>::type floats) {
  for (int i = 0; i < 4; ++i) store(to + 2 * i, c10::Half(floats[i]));
}
DENSECOLL_INLINE VectorOf<uint32_t, 4>::type load_extended(const std::byte* from) {
  return __builtin_convertvector((load<VectorOf<uint16_t, 4>::type>(from)),
                                 VectorOf<uint32_t, 4>::type);
}
DENSECOLL_INLINE void stream_line(const std::byte* from, std::byte* to) {
  std::memcpy(to, from, kLineBytes);
}

#endif

// A release orders ARM's non-temporal stores as it does any others.
DENSECOLL_INLINE void stream_fence() {}

#endif

}  // namespace
}  // namespace densecoll::cpu
