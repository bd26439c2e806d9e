// As much of the driver and of NVML as torch, densecoll and MVAPICH use.

#include <cuda.h>
#include <dlfcn.h>

#include <cstring>

#include "runtime.h"

namespace mockgpu {
namespace {

constexpr int kNvmlSuccess = 0, kNvmlNotSupported = 3;

CUresult unsupported() {
  return CUDA_ERROR_NOT_SUPPORTED;
}

// A context's handle is its device plus 1, so null is no context.
CUcontext context_of(int device) {
  return reinterpret_cast<CUcontext>(device + 1L);
}

}  // namespace

extern "C" {

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned,
                                             unsigned long long,
                                             cudaDriverEntryPointQueryResult* result) {
  *function = dlsym(RTLD_DEFAULT, name);
  if (!*function) *function = reinterpret_cast<void*>(unsupported);
  if (result) *result = cudaDriverEntryPointSuccess;
  return cudaSuccess;
}

CUresult cuInit(unsigned) {
  return CUDA_SUCCESS;
}

CUresult cuGetErrorString(CUresult, const char** text) {
  *text = "mock driver error";
  return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice* device, int index) {
  *device = index;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice) {
  *value = attribute == CU_DEVICE_ATTRIBUTE_MULTICAST_SUPPORTED;
  return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext* context) {
  const Call call;
  *context = context_of(current_context);
  return CUDA_SUCCESS;
}

CUresult cuCtxSetCurrent(CUcontext context) {
  const Call call;
  current_context = address_of(context) - 1;
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned* flags, int* active) {
  const Call call;
  *flags = 0;
  *active = has_context(device);
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  const Call call;
  retain_context(device);
  *context = context_of(device);
  return CUDA_SUCCESS;
}

CUresult cuMemGetAddressRange(CUdeviceptr* begin, size_t* bytes, CUdeviceptr data) {
  const Call call;
  if (current_context < 0) return CUDA_ERROR_INVALID_CONTEXT;
  const Allocation* const found = allocation_at(data);
  if (!found) return CUDA_ERROR_NOT_FOUND;
  if (begin) *begin = found->begin;
  if (bytes) *bytes = found->bytes();
  return CUDA_SUCCESS;
}

CUresult cuMemFree(CUdeviceptr data) {
  return cudaFree(reinterpret_cast<void*>(data)) ? CUDA_ERROR_INVALID_VALUE : CUDA_SUCCESS;
}

// Expandable segments. A handle is its device plus 1, and the memory exists only while mapped.

CUresult cuMemGetAllocationGranularity(size_t* bytes, const CUmemAllocationProp*,
                                       CUmemAllocationGranularity_flags) {
  *bytes = 2 << 20;
  return CUDA_SUCCESS;
}

CUresult cuMemAddressReserve(CUdeviceptr* data, size_t bytes, size_t, CUdeviceptr,
                             unsigned long long) {
  const Call call;
  *data = reserve_addresses(bytes);
  return CUDA_SUCCESS;
}

CUresult cuMemCreate(CUmemGenericAllocationHandle* handle, size_t bytes,
                     const CUmemAllocationProp* properties, unsigned long long) {
  const Call call;
  if (properties->requestedHandleTypes == CU_MEM_HANDLE_TYPE_FABRIC)
    return CUDA_ERROR_NOT_PERMITTED;
  if (bytes > free_bytes(properties->location.id)) return CUDA_ERROR_OUT_OF_MEMORY;
  *handle = properties->location.id + 1;
  return CUDA_SUCCESS;
}

CUresult cuMemMap(CUdeviceptr data, size_t bytes, size_t, CUmemGenericAllocationHandle handle,
                  unsigned long long) {
  const Call call;
  const Allocation piece{data, data + bytes, static_cast<int>(handle - 1), Allocation::kPooled};
  return add_allocation(piece) ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
}

CUresult cuMemUnmap(CUdeviceptr data, size_t) {
  const Call call;
  remove_allocation(data);
  return CUDA_SUCCESS;
}

CUresult cuMemSetAccess(CUdeviceptr, size_t, const CUmemAccessDesc*, size_t) {
  return CUDA_SUCCESS;
}

CUresult cuMemRelease(CUmemGenericAllocationHandle) {
  return CUDA_SUCCESS;
}

CUresult cuMemAddressFree(CUdeviceptr, size_t) {
  return CUDA_SUCCESS;
}

// This one fails, so that torch asks the runtime for the devices.
int nvmlInit() {
  return kNvmlNotSupported;
}

int nvmlInit_v2() {
  return kNvmlSuccess;
}

int nvmlShutdown() {
  return kNvmlSuccess;
}

const char* nvmlErrorString() {
  return "not supported";
}

int nvmlDeviceGetHandleByIndex_v2() {
  return kNvmlSuccess;
}

// A field has 8 bytes that name it, and then 32 of answer. Zeros say that there is no NVLink.
int nvmlDeviceGetFieldValues(void*, int fields, char* values) {
  for (int i = 0; i < fields; ++i) memset(values + 40 * i + 8, 0, 32);
  return kNvmlSuccess;
}

int nvmlDeviceGetHandleByPciBusId_v2() {
  return kNvmlSuccess;
}

int nvmlDeviceGetNvLinkRemoteDeviceType() {
  return kNvmlNotSupported;
}

int nvmlDeviceGetNvLinkRemotePciInfo_v2() {
  return kNvmlNotSupported;
}

int nvmlDeviceGetComputeRunningProcesses() {
  return kNvmlNotSupported;
}

int nvmlSystemGetCudaDriverVersion_v2() {
  return kNvmlNotSupported;
}

// Zeros say that there is no fabric.
int nvmlDeviceGetGpuFabricInfo(void*, char* information) {
  memset(information, 0, 28);
  return kNvmlSuccess;
}

// This structure begins with its version.
int nvmlDeviceGetGpuFabricInfoV(void*, char* information) {
  memset(information + 4, 0, 32);
  return kNvmlSuccess;
}

}  // extern "C"
}  // namespace mockgpu
