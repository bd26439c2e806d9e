#include "device/cuda_calls.h"

#include <cuda.h>
#include <cuda_runtime.h>
#include <dlfcn.h>

#include <stdexcept>
#include <string>

namespace densecoll {
namespace {

// torch shares this runtime, and would take an error that is left there for one of its own.
void check(cudaError_t error, const char* call) {
  if (error == cudaSuccess) return;
  cudaGetLastError();
  throw std::runtime_error(std::string(call) + " failed: " + cudaGetErrorString(error) + ".");
}

}  // namespace

// The driver keeps the mode, so it also holds for an MPI's copy of the runtime. An error is
// ignored, since the caller's next CUDA call fails too.
CaptureMode cuda_exchange_capture_mode(CaptureMode mode) noexcept {
  auto exchanged = static_cast<cudaStreamCaptureMode>(mode);
  cudaThreadExchangeStreamCaptureMode(&exchanged);
  return static_cast<CaptureMode>(exchanged);
}

uint64_t cuda_capture_id(void* stream) {
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  unsigned long long id = 0;
  check(cudaStreamGetCaptureInfo(static_cast<cudaStream_t>(stream), &status, &id),
        "cudaStreamGetCaptureInfo");
  return status == cudaStreamCaptureStatusNone ? 0 : id + 1;
}

// Only the driver API has this query. dlopen lets the extension load on a host with no driver.
bool cuda_is_ipc_capable(const void* data) {
  static const auto get_attribute = reinterpret_cast<decltype(&cuPointerGetAttribute)>(
      dlsym(dlopen("libcuda.so.1", RTLD_LAZY), "cuPointerGetAttribute"));
  int capable = 0;
  return get_attribute &&
         get_attribute(&capable, CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE,
                       reinterpret_cast<CUdeviceptr>(data)) == CUDA_SUCCESS &&
         capable != 0;
}

void cuda_set_device(int device) {
  check(cudaSetDevice(device), "cudaSetDevice");
}

void* cuda_try_malloc(size_t bytes) {
  void* data = nullptr;
  const cudaError_t error = cudaMalloc(&data, bytes);
  if (error != cudaErrorMemoryAllocation) check(error, "cudaMalloc");
  if (error != cudaSuccess) cudaGetLastError();
  return error == cudaSuccess ? data : nullptr;
}

}  // namespace densecoll
