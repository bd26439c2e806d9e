// The runtime's errors, devices and contexts.

#include <cstring>

#include "runtime.h"

namespace mockgpu {
namespace {

thread_local cudaError_t last_error = cudaSuccess;
unsigned contexts = 0;            // A bit for each device.
unsigned allowed_contexts = ~0u;  // Likewise.

void check_context(int device) {
  if (allowed_contexts >> device & 1 && device != setting("MOCKGPU_FORBID", -1)) return;
  fault("a context on device " + std::to_string(device) + ", which this process does not use");
}

bool is_device(int device) {
  return device >= 0 && device < std::ssize(visible_devices());
}

}  // namespace

bool has_context(int device) {
  return contexts >> device & 1;
}

void retain_context(int device) {
  if (has_context(device)) return;
  contexts |= 1u << device;
  count("context " + std::to_string(device));
  check_context(device);
}

int current_device() {
  if (current_context < 0) retain_context(current_context = 0);
  return current_context;
}

cudaError_t fail(cudaError_t error) {
  return last_error = error;
}

extern "C" {

void mockgpu_allow_contexts(unsigned devices) {
  const Lock lock(machine().mutex);
  allowed_contexts = devices;
  for (int device = 0; is_device(device); ++device) {
    if (has_context(device)) check_context(device);
  }
}

cudaError_t cudaGetLastError() {
  return std::exchange(last_error, cudaSuccess);
}

cudaError_t cudaPeekAtLastError() {
  return last_error;
}

const char* cudaGetErrorString(cudaError_t error) {
  if (error == cudaErrorCudartUnloading) return "driver shutting down";
  if (error == cudaErrorMemoryAllocation) return "out of memory";
  return strdup(("mock error " + std::to_string(error)).c_str());
}

const char* cudaGetErrorName(cudaError_t error) {
  return cudaGetErrorString(error);
}

cudaError_t cudaDriverGetVersion(int* version) {
  const Call call;
  *version = CUDART_VERSION;
  return cudaSuccess;
}

cudaError_t cudaRuntimeGetVersion(int* version) {
  const Call call;
  *version = CUDART_VERSION;
  return cudaSuccess;
}

cudaError_t cudaGetDeviceCount(int* devices) {
  const Call call;
  *devices = visible_devices().size();
  return *devices ? cudaSuccess : fail(cudaErrorNoDevice);
}

cudaError_t cudaGetDevice(int* device) {
  const Call call;
  *device = std::max(current_context, 0);
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
  const Call call;
  if (!is_device(device)) return fail(cudaErrorInvalidDevice);
  retain_context(current_context = device);
  return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  const Call call;
  if (!is_device(device)) return fail(cudaErrorInvalidDevice);
  *properties = {};
  strcpy(properties->name, "Mock GPU");
  properties->uuid.bytes[15] = properties->pciBusID = visible_devices()[device] + 1;
  properties->major = 9;
  properties->totalGlobalMem = device_capacity();
  properties->multiProcessorCount = 4;
  properties->warpSize = 32;
  properties->maxThreadsPerBlock = 1024;
  properties->maxThreadsPerMultiProcessor = 2048;
  properties->sharedMemPerBlock = 48 << 10;
  return cudaSuccess;
}

#if CUDART_VERSION >= 13000
// For an MPI that was built with CUDA 12, whose structure differs after the name and the UUID.
cudaError_t cudaGetDeviceProperties_v2(void* properties, int device) {
  constexpr size_t kBytesInCuda12 = 1032;
  cudaDeviceProp newer;
  if (const cudaError_t error = cudaGetDeviceProperties(&newer, device)) return error;
  memset(properties, 0, kBytesInCuda12);
  memcpy(properties, &newer, sizeof newer.name + sizeof newer.uuid);
  return cudaSuccess;
}
#endif

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
  const Call call;
  *value = attribute == cudaDevAttrComputeCapabilityMajor
               ? 9
               : attribute == cudaDevAttrMemoryPoolsSupported;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetPCIBusId(char* id, int size, int device) {
  const Call call;
  if (!is_device(device)) return fail(cudaErrorInvalidDevice);
  snprintf(id, size, "0000:%02x:00.0", visible_devices()[device] + 1);
  return cudaSuccess;
}

cudaError_t cudaDeviceCanAccessPeer(int* can, int, int) {
  const Call call;
  *can = 0;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  const Call call;
  current_device();
  *least = 0;
  *greatest = -5;
  return cudaSuccess;
}

cudaError_t cudaDeviceSynchronize() {
  Call call;
  if (Capture* const capture = any_capture()) return invalidate(*capture);
  synchronize_device(call, current_device());
  return cudaSuccess;
}

}  // extern "C"
}  // namespace mockgpu
