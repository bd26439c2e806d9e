#pragma once

// The differences between the C++ APIs of torch 2.11 to 2.15. Where 2.14 renamed a method of
// c10d::Backend, the new name calls the old one, which is the one that we override.

#include <torch/csrc/profiler/orchestration/observer.h>
#include <torch/version.h>

// For c10d::Backend::gather_single and c10d::Backend::Options::clone.
#if TORCH_VERSION_MINOR >= 14
#define DENSECOLL_OVERRIDE_SINCE_2_14 override
#else
#define DENSECOLL_OVERRIDE_SINCE_2_14
#endif

namespace densecoll {

// Older versions pass NCCL a float32 factor for bfloat16, of which it reads the wrong half.
inline constexpr bool kNcclPremultipliesBFloat16 = TORCH_VERSION_MINOR >= 14;

// Calls visit(state) with the profiler of all threads, or else this thread's, or else null.
auto with_profiler_state(const auto& visit) {
  using torch::profiler::impl::ProfilerStateBase;
#if TORCH_VERSION_MINOR >= 14
  const std::shared_ptr<ProfilerStateBase> global = ProfilerStateBase::getGlobal();
  return visit(global ? global.get() : ProfilerStateBase::getTLS());
#else
  return visit(ProfilerStateBase::get());
#endif
}

}  // namespace densecoll
