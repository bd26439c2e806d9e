#pragma once

#include <c10/core/StreamGuard.h>

#include <cstring>

#include "device/gpu.h"
#include "engine/mail/dock.h"

namespace densecoll {

// Point-to-point messages of a GPU's tensors, over a transport of the host's. Kernels reach only
// the GPU's memory and pinned memory, so letters and shared slots take one more copy.
class GpuDock final : public Dock {
 public:
  // With `device_pointers`, the transport takes the GPU's memory, and the staging is there.
  GpuDock(const Gpu& gpu, const MailProfile& mail, bool device_pointers, int64_t workspace_bytes)
      : Dock(device_pointers ? slot_bytes_within(mail_bytes_of(workspace_bytes), 2 * kSlots)
                             : mail.slot_bytes,
             device_pointers),
        gpu_(gpu) {
    const c10::StreamGuard guard(gpu.own_stream());
    const auto pinned = [&](size_t bytes) {
      return c10::Storage({}, bytes, gpu.accelerator().allocate_pinned(bytes));
    };
    bounce_ = pinned(std::max(mail.inline_bytes, mail.shared_slots ? slot_bytes : 0));
    const int64_t bytes = mail.shared_slots ? 0 : 2 * kSlots * slot_bytes;
    if (bytes > 0) staging_ = device_pointers ? gpu.allocate(bytes) : pinned(bytes);
  }

  void pack(const View& from, Range range, std::byte* to) override {
    std::byte* const packed = is_staging(to) ? to : bounce();
    run(Hazard::kPacked, [&](const Kernels& kernels) { kernels.pack(from, range, packed); });
    if (packed != to) std::memcpy(to, packed, range.size() * from.width());
  }

  void unpack(const std::byte* from, const View& to, Range range) override {
    const std::byte* const packed = is_staging(from) ? from : bounce();
    if (packed != from) std::memcpy(bounce(), from, range.size() * to.width());
    run(Hazard::kUnpacked, [&](const Kernels& kernels) { kernels.unpack(packed, to, range); });
  }

  std::shared_ptr<void> enter() const override {
    return reachable ? std::make_shared<c10::DeviceGuard>(gpu_.device()) : nullptr;
  }

  std::byte* staging() override { return static_cast<std::byte*>(staging_.mutable_data()); }

 private:
  std::byte* bounce() const { return static_cast<std::byte*>(bounce_.mutable_data()); }
  bool is_staging(const std::byte* data) {
    return staging_ && data >= staging() && data < staging() + staging_.nbytes();
  }

  void run(Hazard hazard, const auto& launch) const {
    const c10::Stream stream = gpu_.own_stream();
    const c10::StreamGuard guard(stream);
    launch(*gpu_.accelerator().kernels(stream));
    gpu_.await(hazard, Mark(stream));
  }

  const Gpu gpu_;
  c10::Storage bounce_;
  c10::Storage staging_;
};

}  // namespace densecoll
