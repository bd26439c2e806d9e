#include "mpi_kernels.h"

namespace mockgpu {
namespace {

// The kernel's parameters are the input, the output to which it adds, and the count.
template <class T>
Action sum(void** arguments) {
  const void* const input = *static_cast<void**>(arguments[0]);
  const void* const output = *static_cast<void**>(arguments[1]);
  const size_t count = *static_cast<size_t*>(arguments[2]);
  return [=](Accesses& accesses) {
    const auto touch = [&](const void* data, bool writes) {
      return reinterpret_cast<T*>(accesses.touch(data, count * sizeof(T), writes, "MPI's sum"));
    };
    T *const from = touch(input, false), *const to = touch(output, true);
    for (size_t i = 0; from && to && i < count; ++i) to[i] += from[i];
  };
}

}  // namespace

Action mpi_kernel(const std::string& name, void** arguments) {
  const auto is_sum_of = [&](const std::string& type) {
    return name.starts_with("yaksuri_cudai_kernel_pack_SUM_" + type + "(");
  };
  if (is_sum_of("float")) return sum<float>(arguments);
  if (is_sum_of("double")) return sum<double>(arguments);
  if (is_sum_of("int8_t")) return sum<int8_t>(arguments);
  if (is_sum_of("int16_t")) return sum<int16_t>(arguments);
  if (is_sum_of("int32_t")) return sum<int32_t>(arguments);
  if (is_sum_of("int64_t")) return sum<int64_t>(arguments);
  return nullptr;
}

}  // namespace mockgpu
