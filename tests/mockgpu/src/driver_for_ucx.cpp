// The driver's forms of the runtime's calls, which UCX's CUDA module uses. Without that module,
// densecoll does not take an MPI over UCX for CUDA-aware.

#include <cuda.h>
#include <dlfcn.h>

#include <cstring>

#include "runtime.h"

namespace mockgpu {
namespace {

// The contexts that were current before each cuCtxPushCurrent.
thread_local std::vector<int> context_stack;

// The two sets of errors have the same numbers.
CUresult result_of(cudaError_t error) {
  return static_cast<CUresult>(error);
}

void* pointer(CUdeviceptr address) {
  return reinterpret_cast<void*>(address);
}

// Memory that CUDA does not know has zero for every attribute.
void get_attribute(void* value, CUpointer_attribute attribute, const Allocation* found) {
  const Allocation known = found ? *found : Allocation{};
  const auto set = [&](auto answer) { memcpy(value, &answer, sizeof answer); };
  switch (attribute) {
    case CU_POINTER_ATTRIBUTE_MEMORY_TYPE:
      return set(!found                              ? 0
                 : known.kind == Allocation::kPinned ? int{CU_MEMORYTYPE_HOST}
                                                     : int{CU_MEMORYTYPE_DEVICE});
    case CU_POINTER_ATTRIBUTE_IS_MANAGED:
      return set(int{known.kind == Allocation::kManaged});
    case CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE:
      return set(int{found && known.kind == Allocation::kPlain});
    case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL:
      return set(known.device);
    case CU_POINTER_ATTRIBUTE_CONTEXT:
      return set(found ? known.device + 1L : 0);
    case CU_POINTER_ATTRIBUTE_BUFFER_ID:
    case CU_POINTER_ATTRIBUTE_RANGE_START_ADDR:
      return set(known.begin);
    case CU_POINTER_ATTRIBUTE_RANGE_SIZE:
      return set(known.bytes());
    case CU_POINTER_ATTRIBUTE_SYNC_MEMOPS:
      return set(0);
    case CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE:
    case CU_POINTER_ATTRIBUTE_ALLOWED_HANDLE_TYPES:
      return set(0L);
    default:
      return fault("the mock lacks the pointer attribute " + std::to_string(attribute));
  }
}

}  // namespace

extern "C" {

CUresult cuGetProcAddress(const char* name, void** function, int, cuuint64_t,
                          CUdriverProcAddressQueryResult* result) {
  *function = dlsym(RTLD_DEFAULT, name);
  if (result) {
    *result = *function ? CU_GET_PROC_ADDRESS_SUCCESS : CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND;
  }
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetCount(int* devices) {
  *devices = visible_devices().size();
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetName(char* name, int size, CUdevice) {
  snprintf(name, size, "Mock GPU");
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetUuid(CUuuid* uuid, CUdevice device) {
  cudaDeviceProp properties;
  const cudaError_t error = cudaGetDeviceProperties(&properties, device);
  *uuid = properties.uuid;
  return result_of(error);
}

#if CUDA_VERSION >= 13000
#undef cuDeviceGetUuid  // CUDA 12 has it under the plain name.
CUresult cuDeviceGetUuid(CUuuid* uuid, CUdevice device) {
  return cuDeviceGetUuid_v2(uuid, device);
}
#endif

CUresult cuDeviceTotalMem(size_t* bytes, CUdevice) {
  *bytes = device_capacity();
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRelease(CUdevice) {
  return CUDA_SUCCESS;
}

CUresult cuCtxGetDevice(CUdevice* device) {
  *device = current_context;
  return current_context < 0 ? CUDA_ERROR_INVALID_CONTEXT : CUDA_SUCCESS;
}

CUresult cuCtxGetId(CUcontext context, unsigned long long* id) {
  *id = context ? address_of(context) : current_context + 1;
  return *id ? CUDA_SUCCESS : CUDA_ERROR_INVALID_CONTEXT;
}

CUresult cuCtxPushCurrent(CUcontext context) {
  context_stack.push_back(current_context);
  return cuCtxSetCurrent(context);
}

CUresult cuCtxPopCurrent(CUcontext* context) {
  if (context_stack.empty()) return CUDA_ERROR_INVALID_CONTEXT;
  if (context) cuCtxGetCurrent(context);
  current_context = context_stack.back();
  context_stack.pop_back();
  return CUDA_SUCCESS;
}

CUresult cuPointerGetAttribute(void* value, CUpointer_attribute attribute, CUdeviceptr data) {
  const Call call;
  if (!allocation_at(data)) return CUDA_ERROR_INVALID_VALUE;
  get_attribute(value, attribute, allocation_at(data));
  return CUDA_SUCCESS;
}

CUresult cuPointerGetAttributes(unsigned size, CUpointer_attribute* attributes, void** values,
                                CUdeviceptr data) {
  const Call call;
  for (unsigned i = 0; i < size; ++i) get_attribute(values[i], attributes[i], allocation_at(data));
  return CUDA_SUCCESS;
}

CUresult cuPointerSetAttribute(const void*, CUpointer_attribute, CUdeviceptr) {
  return CUDA_SUCCESS;
}

CUresult cuMemAlloc(CUdeviceptr* data, size_t bytes) {
  return result_of(cudaMalloc(reinterpret_cast<void**>(data), bytes));
}

CUresult cuMemHostRegister(void* data, size_t bytes, unsigned flags) {
  if (current_context < 0) return CUDA_ERROR_INVALID_CONTEXT;
  const CUresult result = result_of(cudaHostRegister(data, bytes, flags));
  cudaGetLastError();  // The driver's errors are not the runtime's to report.
  return result;
}

CUresult cuMemHostUnregister(void* data) {
  const CUresult result = result_of(cudaHostUnregister(data));
  cudaGetLastError();
  return result;
}

// UCX tries this to learn whether memory is a piece of an expandable segment.
CUresult cuMemRetainAllocationHandle(CUmemGenericAllocationHandle*, void*) {
  return CUDA_ERROR_INVALID_VALUE;
}

CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream stream) {
  return result_of(cudaMemcpyAsync(pointer(to), pointer(from), bytes, cudaMemcpyDefault, stream));
}

CUresult cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream stream) {
  return cuMemcpyAsync(to, from, bytes, stream);
}

CUresult cuIpcGetMemHandle(CUipcMemHandle* handle, CUdeviceptr data) {
  return result_of(
      cudaIpcGetMemHandle(reinterpret_cast<cudaIpcMemHandle_t*>(handle), pointer(data)));
}

CUresult cuIpcOpenMemHandle(CUdeviceptr* data, CUipcMemHandle handle, unsigned flags) {
  return result_of(cudaIpcOpenMemHandle(reinterpret_cast<void**>(data),
                                        reinterpret_cast<cudaIpcMemHandle_t&>(handle), flags));
}

CUresult cuIpcCloseMemHandle(CUdeviceptr data) {
  return result_of(cudaIpcCloseMemHandle(pointer(data)));
}

CUresult cuStreamCreate(CUstream* stream, unsigned flags) {
  return result_of(cudaStreamCreateWithFlags(stream, flags));
}

CUresult cuStreamDestroy(CUstream stream) {
  return result_of(cudaStreamDestroy(stream));
}

CUresult cuStreamSynchronize(CUstream stream) {
  return result_of(cudaStreamSynchronize(stream));
}

CUresult cuEventCreate(CUevent* event, unsigned flags) {
  return result_of(cudaEventCreateWithFlags(event, flags));
}

// Unlike the runtime's, it makes no context.
CUresult cuEventDestroy(CUevent) {
  return CUDA_SUCCESS;
}

CUresult cuEventRecord(CUevent event, CUstream stream) {
  return result_of(cudaEventRecord(event, stream));
}

CUresult cuEventQuery(CUevent event) {
  return result_of(cudaEventQuery(event));
}

}  // extern "C"
}  // namespace mockgpu
