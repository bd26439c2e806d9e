#pragma once

#include <c10/core/StreamGuard.h>

#include <cstring>

#include "device/exportable_pool.h"
#include "device/gpu.h"
#include "engine/p2p/stager.h"

namespace densecoll {

// Stages point-to-point messages of GPU tensors for a host connection. Kernels reach only GPU
// memory and pinned memory, so eager packets and shared slots take one more copy, through a bounce
// buffer.
class GpuStager final : public Stager {
 public:
  // With `device_pointers`, the transport takes the GPU's memory, and the staging is there.
  GpuStager(const Gpu& gpu, int rank, const MessageLimits& limits, bool device_pointers,
            int64_t workspace_bytes, std::shared_ptr<Traffic> traffic)
      : Stager(device_pointers ? slot_bytes_within(message_bytes_of(workspace_bytes), 2 * kSlots)
                               : limits.slot_bytes,
               device_pointers, std::move(traffic)),
        gpu_(gpu),
        rank_(rank) {
    // In a cluster, the slots of some peers are shared whatever these limits say.
    bounce_ = gpu.allocate_pinned(std::max(limits.inline_bytes, device_pointers ? 0 : slot_bytes));
    if (limits.shared_slots) return;
    const int64_t bytes = 2 * kSlots * slot_bytes;
    staging_ = device_pointers ? lease_exportable(gpu.device(), bytes) : gpu.allocate_pinned(bytes);
  }

  // Any thread may call these two, which end a wait for the stager's kernels.
  void set_timeout(Timeout timeout) { timeout_ = timeout; }
  void abort() { cancellation_.request(Cancellation::kAbort); }

  void pack(const View& from, Range range, std::byte* to) override {
    std::byte* const packed = is_staging(to) ? to : bounce();
    run([&](const Kernels& kernels) { kernels.pack(from, range, packed); });
    if (packed != to) std::memcpy(to, packed, range.size() * from.width());
  }

  void unpack(const std::byte* from, const View& to, Range range) override {
    const std::byte* const packed = is_staging(from) ? from : bounce();
    if (packed != from) std::memcpy(bounce(), from, range.size() * to.width());
    run([&](const Kernels& kernels) { kernels.unpack(packed, to, range); });
  }

  std::shared_ptr<void> enter() const override {
    return reachable ? std::make_shared<DeviceScope>(gpu_.device()) : nullptr;
  }

  std::byte* staging() override { return static_cast<std::byte*>(staging_.mutable_data()); }

 private:
  std::byte* bounce() const { return static_cast<std::byte*>(bounce_.mutable_data()); }
  bool is_staging(const std::byte* data) {
    return staging_ && data >= staging() && data < staging() + staging_.nbytes();
  }

  void run(const auto& launch) {
    const DeviceScope scope(gpu_.device());
    const c10::StreamGuard guard(gpu_.own_stream());
    try {
      launch(*current_kernels(gpu_.device()));
      gpu_.await_own_kernels({"", 0, "", rank_, timeout_, cancellation_});
    } catch (...) {
      if (!gpu_.drain()) new std::pair(bounce_, staging_);  // A kernel may yet use them.
      throw;
    }
  }

  const Gpu gpu_;
  const int rank_;
  std::atomic<Timeout> timeout_{};  // Publishes nothing but itself.
  Cancellation cancellation_;
  c10::Storage bounce_;
  c10::Storage staging_;
};

}  // namespace densecoll
