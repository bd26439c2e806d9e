// The runtime's allocators and copies, and CUDA IPC.

#include <unistd.h>

#include <algorithm>
#include <cstring>

#include "runtime.h"

namespace mockgpu {
namespace {

struct Import {
  uintptr_t begin = 0;
  int opened = 0;
};
// By the exporter's process, and the offset in its file.
auto& imports = *new std::map<std::pair<int, size_t>, Import>;

cudaError_t allocate(void** data, size_t bytes, int device, Allocation::Kind kind) {
  *data = nullptr;
  if (bytes == 0) return cudaSuccess;
  if (bytes > free_bytes(device)) return fail(cudaErrorMemoryAllocation);
  const uintptr_t begin = reserve_addresses(bytes);
  if (!add_allocation({begin, begin + bytes, device, kind})) return fail(cudaErrorMemoryAllocation);
  *data = reinterpret_cast<void*>(begin);
  return cudaSuccess;
}

cudaError_t allocate_on_host(void** data, size_t bytes, Allocation::Kind kind) {
  const int device = current_device();
  if (is_full()) return fail(cudaErrorMemoryAllocation);
  *data = aligned_alloc(4096, (bytes + 4096) & -4096);
  add_allocation({address_of(*data), address_of(*data) + bytes, device, kind});
  return cudaSuccess;
}

const Allocation* allocation_beginning_at(const void* data) {
  const Allocation* const found = allocation_at(address_of(data));
  return found && found->begin == address_of(data) ? found : nullptr;
}

cudaError_t release(Lock& lock, void* data) {
  current_device();
  if (!data) return cudaSuccess;
  if (!allocation_beginning_at(data)) return fail(cudaErrorInvalidValue);
  const Allocation gone = *allocation_beginning_at(data);
  synchronize_device(lock, gone.device);
  remove_allocation(gone.begin);
  if (gone.is_on_host()) free(data);
  return cudaSuccess;
}

// Only the pieces of an expandable segment may be copied as one.
bool leaves_its_allocation(const void* data, size_t bytes) {
  const Allocation* const found = allocation_at(address_of(data));
  return found && found->kind != Allocation::kPooled && address_of(data) + bytes > found->end;
}

// Pageable memory is read before the call returns, and written only after the stream has drained.
cudaError_t copy(Lock& lock, void* to, const void* from, size_t bytes, Stream& stream) {
  if (bytes == 0) return cudaSuccess;
  if (leaves_its_allocation(to, bytes) || leaves_its_allocation(from, bytes)) {
    fault("a memcpy goes beyond the end of its allocation");
    return fail(cudaErrorInvalidValue);
  }
  const bool writes_pageable = !allocation_at(address_of(to));
  if (writes_pageable && stream.capture) return invalidate(*stream.capture);
  std::shared_ptr<std::string> saved;
  if (!allocation_at(address_of(from))) {
    saved = std::make_shared<std::string>(static_cast<const char*>(from), bytes);
  }
  enqueue_action(stream, "memcpy", [=](Accesses& accesses) {
    const char* const source = saved ? saved->data() : accesses.touch(from, bytes, false, "memcpy");
    void* const target = writes_pageable ? to : accesses.touch(to, bytes, true, "memcpy");
    if (source && target) memmove(target, source, bytes);
  });
  if (writes_pageable) synchronize(lock, stream.clock);
  return cudaSuccess;
}

}  // namespace

extern "C" {

cudaError_t cudaMalloc(void** data, size_t bytes) {
  const Call call;
  if (breaks_a_capture()) return cudaErrorStreamCaptureUnsupported;
  return allocate(data, bytes, current_device(), Allocation::kPlain);
}

cudaError_t cudaMallocManaged(void** data, size_t bytes, unsigned) {
  const Call call;
  return allocate_on_host(data, bytes, Allocation::kManaged);
}

cudaError_t cudaFree(void* data) {
  Call call;
  if (breaks_a_capture()) return cudaErrorStreamCaptureUnsupported;
  return release(call, data);
}

cudaError_t cudaMallocAsync(void** data, size_t bytes, cudaStream_t stream) {
  const Call call;
  return allocate(data, bytes, stream_of(stream).device, Allocation::kPooled);
}

cudaError_t cudaFreeAsync(void* data, cudaStream_t handle) {
  const Call call;
  Stream& stream = stream_of(handle);
  if (!allocation_beginning_at(data)) return fail(cudaErrorInvalidValue);
  if (stream.capture) return cudaSuccess;
  enqueue_action(stream, "cudaFreeAsync", [gone = *allocation_beginning_at(data)](Accesses& used) {
    used.note(gone.begin, gone.bytes(), true);
    remove_allocation(gone.begin);
  });
  return cudaSuccess;
}

cudaError_t cudaDeviceGetDefaultMemPool(cudaMemPool_t* pool, int) {
  *pool = nullptr;
  return cudaSuccess;
}

cudaError_t cudaMemPoolSetAttribute(cudaMemPool_t, cudaMemPoolAttr, void*) {
  return cudaSuccess;
}

cudaError_t cudaMemPoolGetAttribute(cudaMemPool_t, cudaMemPoolAttr, void* value) {
  *static_cast<uint64_t*>(value) = 0;
  return cudaSuccess;
}

cudaError_t cudaMemPoolTrimTo(cudaMemPool_t, size_t) {
  return cudaSuccess;
}

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  const Call call;
  *free = free_bytes(current_device());
  *total = device_capacity();
  return cudaSuccess;
}

cudaError_t cudaHostAlloc(void** data, size_t bytes, unsigned) {
  const Call call;
  return allocate_on_host(data, bytes, Allocation::kPinned);
}

cudaError_t cudaMallocHost(void** data, size_t bytes) {
  return cudaHostAlloc(data, bytes, 0);
}

cudaError_t cudaFreeHost(void* data) {
  Call call;
  return release(call, data);
}

cudaError_t cudaHostRegister(void* data, size_t bytes, unsigned) {
  const Call call;
  const int device = current_device();
  if (allocation_at(address_of(data))) return fail(cudaErrorHostMemoryAlreadyRegistered);
  add_allocation({address_of(data), address_of(data) + bytes, device, Allocation::kPinned});
  return cudaSuccess;
}

cudaError_t cudaHostUnregister(void* data) {
  const Call call;
  if (!allocation_beginning_at(data)) return fail(cudaErrorHostMemoryNotRegistered);
  remove_allocation(address_of(data));
  return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* data) {
  const Call call;
  current_device();
  // The structure of CUDA 12 ends after these fields.
  attributes->type = cudaMemoryTypeUnregistered;
  attributes->device = cudaInvalidDeviceId;
  attributes->devicePointer = attributes->hostPointer = nullptr;
  const Allocation* const found = allocation_at(address_of(data));
  if (!found) return cudaSuccess;
  attributes->device = found->device;
  attributes->devicePointer = const_cast<void*>(data);
  attributes->type = found->kind == Allocation::kPinned    ? cudaMemoryTypeHost
                     : found->kind == Allocation::kManaged ? cudaMemoryTypeManaged
                                                           : cudaMemoryTypeDevice;
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind,
                            cudaStream_t stream) {
  Call call;
  return copy(call, to, from, bytes, stream_of(stream));
}

cudaError_t cudaMemcpyPeerAsync(void* to, int, const void* from, int, size_t bytes,
                                cudaStream_t stream) {
  Call call;
  return copy(call, to, from, bytes, stream_of(stream));
}

cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, cudaMemcpyKind) {
  Call call;
  Stream& stream = stream_of(nullptr);
  const cudaError_t error = copy(call, to, from, bytes, stream);
  synchronize(call, stream.clock);
  return error;
}

cudaError_t cudaMemsetAsync(void* data, int value, size_t bytes, cudaStream_t stream) {
  const Call call;
  enqueue_action(stream_of(stream), "memset", [=](Accesses& accesses) {
    if (char* const to = accesses.touch(data, bytes, true, "memset")) memset(to, value, bytes);
  });
  return cudaSuccess;
}

cudaError_t cudaMemset(void* data, int value, size_t bytes) {
  return cudaMemsetAsync(data, value, bytes, nullptr);
}

// For mpi_watch.cpp. Returns whether the buffer is on the device.
bool mockgpu_check_mpi_buffer(const char* name, const void* data, size_t bytes) {
  const Lock lock(machine().mutex);
  const Allocation* const found = allocation_at(address_of(data));
  if (!found || found->is_on_host()) return false;
  const std::string call = name;
  count("device buffers for " + call);
  if (found->kind != Allocation::kPlain) {
    fault(call + " is given memory that CUDA IPC cannot export");
  } else if (leaves_its_allocation(data, bytes)) {
    fault(call + " is given a buffer that goes beyond its allocation");
  } else if (found->device != current_context) {
    fault(call + " is called on a thread that has no context on the buffer's device");
  }
  return true;
}

// A handle stands for the whole allocation that holds the address, and for no neighbour of it.
cudaError_t cudaIpcGetMemHandle(cudaIpcMemHandle_t* handle, void* data) {
  const Call call;
  current_device();
  const Allocation* const found = allocation_at(address_of(data));
  if (!found || found->kind != Allocation::kPlain) return fail(cudaErrorInvalidValue);
  const Export exported = export_allocation(*found);
  static_assert(sizeof exported <= sizeof *handle);
  *handle = {};
  memcpy(handle, &exported, sizeof exported);
  return cudaSuccess;
}

cudaError_t cudaIpcOpenMemHandle(void** data, cudaIpcMemHandle_t handle, unsigned) {
  const Call call;
  Export exported;
  memcpy(&exported, &handle, sizeof exported);
  if (exported.process == getpid()) return fail(cudaErrorDeviceUninitialized);
  const int device = current_device();
  Import& import = imports[{exported.process, exported.offset}];
  if (import.opened == 0) import.begin = import_allocation(exported, device);
  if (!import.begin) return fail(cudaErrorInvalidResourceHandle);
  ++import.opened;
  *data = reinterpret_cast<void*>(import.begin);
  return cudaSuccess;
}

cudaError_t cudaIpcCloseMemHandle(void* data) {
  const Call call;
  const auto found = std::ranges::find(imports, address_of(data),
                                       [](const auto& entry) { return entry.second.begin; });
  if (found == imports.end()) return fail(cudaErrorInvalidValue);
  if (--found->second.opened > 0) return cudaSuccess;
  remove_allocation(address_of(data));
  imports.erase(found);
  return cudaSuccess;
}

}  // extern "C"
}  // namespace mockgpu
