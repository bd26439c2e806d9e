#pragma once

// The CUDA calls that torch's generic streams, events and allocator lack. They act on the current
// device, and throw std::runtime_error for an error from CUDA. Any thread may call them.

#include <cstddef>
#include <cstdint>

namespace densecoll {

// Without CUDA, no_cuda.cpp defines these functions and those of cuda_kernels.h. CUDA tensors are
// then refused before any of them is reached.
#ifdef DENSECOLL_HAS_CUDA
inline constexpr bool kHasCuda = true;
#else
inline constexpr bool kHasCuda = false;
#endif

// Which calls of a thread invalidate a graph capture. The values are cudaStreamCaptureMode's.
enum class CaptureMode { kGlobal, kThreadLocal, kRelaxed };

// Sets this thread's mode, and returns the one that it had.
CaptureMode cuda_exchange_capture_mode(CaptureMode mode) noexcept;
// Identifies the graph capture that a cudaStream_t is in, or is 0.
uint64_t cuda_capture_id(void* stream);

// Makes the device's context current on this thread. A c10::DeviceGuard does not do so for device
// 0, which a new thread seems to have already.
void cuda_set_device(int device);

// Whether cudaIpcGetMemHandle takes this memory. CUDA-aware MPIs call it on any device pointer.
// torch's memory fails under expandable_segments:True and backend:cudaMallocAsync.
bool cuda_is_ipc_capable(const void* data);
// Null if the device is full.
void* cuda_try_malloc(size_t bytes);

}  // namespace densecoll
