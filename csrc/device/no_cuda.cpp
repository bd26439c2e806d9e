// Stands for the CUDA code in a build without nvcc.

#ifndef DENSECOLL_HAS_CUDA

#include <stdexcept>

#include "device/cuda_calls.h"
#include "kernels/cuda/cuda_kernels.h"

namespace densecoll {
namespace {

template <class Result = void>
Result without_cuda() {
  throw std::logic_error("densecoll: this build has no CUDA code.");
}

}  // namespace

CaptureMode cuda_exchange_capture_mode(CaptureMode mode) noexcept {
  return mode;
}
uint64_t cuda_capture_id(void*) {
  return without_cuda<uint64_t>();
}
void cuda_set_device(int) {
  without_cuda();
}
bool cuda_is_ipc_capable(const void*) {
  return without_cuda<bool>();
}
void* cuda_try_malloc(size_t) {
  return without_cuda<void*>();
}
std::unique_ptr<Kernels> cuda_kernels(void*) {
  return without_cuda<std::unique_ptr<Kernels>>();
}
void cuda_load_kernels() {
  without_cuda();
}
uint64_t cuda_launches() {
  return 0;
}

}  // namespace densecoll

#endif
