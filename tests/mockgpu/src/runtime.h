#pragma once

// What the files of the CUDA runtime and driver share.

#include <cuda_runtime_api.h>

#include "streams.h"

namespace mockgpu {

// The device whose context is current on this thread, or -1.
inline thread_local int current_context = -1;

// Makes the device's context, if there is none.
void retain_context(int device);
bool has_context(int device);

// As in CUDA, a thread with no context gets device 0 and makes a context there.
int current_device();

inline Stream& stream_of(void* handle) {
  return stream_on(current_device(), handle);
}

// Keeps the error for cudaGetLastError, and returns it.
cudaError_t fail(cudaError_t error);

// Spoils the capture, and fails.
cudaError_t invalidate(Capture& capture);

// For a call that CUDA takes for unsafe during a capture. Spoils one whose mode forbids the call.
bool breaks_a_capture();

// One of the captures that are under way, or null.
Capture* any_capture();

}  // namespace mockgpu
