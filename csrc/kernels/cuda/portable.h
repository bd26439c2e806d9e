#pragma once

// What lets the kernels' source compile for the GPU with nvcc, and for the host with any compiler.

#include <cstddef>
#include <cstdint>
#include <cstring>

#ifdef __CUDACC__
#define DENSECOLL_ANYWHERE __host__ __device__ __forceinline__
#else
#define DENSECOLL_ANYWHERE inline
#endif

// An array stays in registers only if every index is a constant, so loops over one must unroll.
#ifdef __CUDA_ARCH__
#define DENSECOLL_UNROLL _Pragma("unroll")
#define DENSECOLL_NO_UNROLL _Pragma("unroll 1")
#else
#define DENSECOLL_UNROLL
#define DENSECOLL_NO_UNROLL
#endif

namespace densecoll::cuda {

// A place in global memory. An idle thread works one out beyond its buffer, as no pointer may.
using Address = uint64_t;

// The widest word.
struct alignas(16) Vector {
  uint32_t parts[4];
};

template <class T>
DENSECOLL_ANYWHERE constexpr T least(T a, T b) {
  return a < b ? a : b;
}

template <class To, class From>
DENSECOLL_ANYWHERE To same_bits(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

// The argument must not be 0.
DENSECOLL_ANYWHERE int leading_zeros(uint32_t bits) {
#ifdef __CUDA_ARCH__
  return __clz(static_cast<int>(bits));
#else
  return __builtin_clz(bits);
#endif
}

}  // namespace densecoll::cuda
