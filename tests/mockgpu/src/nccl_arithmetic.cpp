// NCCL's reductions.

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include <cmath>
#include <span>

#include "nccl_comm.h"

namespace mockgpu {
namespace {

// The type in which one step is worked out, before it is rounded.
template <class T>
using Wide = std::conditional_t<std::is_arithmetic_v<T>, T, float>;

auto with_type(ncclDataType_t type, auto action) {
  switch (type) {
    case ncclInt8:
      return action(int8_t());
    case ncclUint8:
      return action(uint8_t());
    case ncclInt32:
      return action(int32_t());
    case ncclUint32:
      return action(uint32_t());
    case ncclInt64:
      return action(int64_t());
    case ncclUint64:
      return action(uint64_t());
    case ncclFloat8e4m3:
      return action(__nv_fp8_e4m3());
    case ncclFloat8e5m2:
      return action(__nv_fp8_e5m2());
    case ncclFloat16:
      return action(__half());
    case ncclBfloat16:
      return action(__nv_bfloat16());
    case ncclFloat32:
      return action(float());
    default:
      return action(double());
  }
}

// MIN and MAX drop a NaN, as CUDA's fmin and fmax do.
template <class T>
T combine(ncclRedOp_t op, T a, T b) {
  if (op == ncclProd) return a * b;
  if (op != ncclMin && op != ncclMax) return a + b;
  if constexpr (std::is_integral_v<T>) {
    return op == ncclMin ? std::min(a, b) : std::max(a, b);
  } else {
    return op == ncclMin ? std::fmin(a, b) : std::fmax(a, b);
  }
}

}  // namespace

size_t width_of(ncclDataType_t type) {
  return with_type(type, [](auto element) { return sizeof element; });
}

bool is_floating(ncclDataType_t type) {
  return with_type(type, []<class T>(T) { return !std::is_integral_v<T>; });
}

double scalar_at(const void* data, ncclDataType_t type) {
  return with_type(type,
                   [&]<class T>(T) -> double { return Wide<T>(*static_cast<const T*>(data)); });
}

void scale(std::string& part, ncclDataType_t type, double factor) {
  with_type(type, [&]<class T>(T) {
    const auto rounded = Wide<T>(T(Wide<T>(factor)));
    for (T& element : std::span(reinterpret_cast<T*>(part.data()), part.size() / sizeof(T))) {
      element = T(Wide<T>(element) * rounded);
    }
  });
}

void reduce(const std::vector<std::string>& parts, ncclDataType_t type, ncclRedOp_t op, char* to) {
  with_type(type, [&]<class T>(T) {
    for (size_t i = 0; i < parts[0].size() / sizeof(T); ++i) {
      const auto of = [&](size_t rank) {
        return reinterpret_cast<const T*>(parts[rank].data())[i];
      };
      T total = of(parts.size() - 1);
      for (size_t rank = parts.size() - 1; rank-- > 0;) {
        total = T(combine(op, Wide<T>(total), Wide<T>(of(rank))));
      }
      if (op == ncclAvg) total = T(Wide<T>(total) / Wide<T>(parts.size()));
      reinterpret_cast<T*>(to)[i] = total;
    }
  });
}

}  // namespace mockgpu
