#pragma once

#include <memory>

#include "base/traffic.h"
#include "kernels/kernels.h"
#include "transport/host_connection.h"

namespace densecoll {

// How point-to-point messages reach the tensors of one device. One thread at a time may use it.
class Stager {
 public:
  virtual ~Stager() = default;

  // Both have completed when they return. The packed side is in staging(), or else in any host
  // memory.
  virtual void pack(const View& from, Range range, std::byte* to) = 0;
  virtual void unpack(const std::byte* from, const View& to, Range range) = 0;
  // pack() into a shared slot, which the receiver reads where it lies.
  virtual void pack_for_peer(const View& from, Range range, std::byte* to) {
    pack(from, range, to);
  }
  // 2 * kSlots slots that the transport can reach, for a connection without shared slots.
  virtual std::byte* staging() = 0;
  // Makes the device current on this thread while the result lives, as a CUDA-aware MPI needs.
  virtual std::shared_ptr<void> enter() const { return nullptr; }

  const int64_t slot_bytes;
  const bool reachable;  // The transport can take a tensor's own memory.
  const std::shared_ptr<Traffic> traffic;

 protected:
  Stager(int64_t slot_bytes, bool reachable, std::shared_ptr<Traffic> traffic)
      : slot_bytes(slot_bytes), reachable(reachable), traffic(std::move(traffic)) {}
};

class HostStager final : public Stager {
 public:
  HostStager(const Kernels& kernels, const MessageLimits& limits, std::shared_ptr<Traffic> traffic)
      : Stager(limits.slot_bytes, /*reachable=*/true, std::move(traffic)),
        kernels_(kernels),
        slots_(2 * kSlots * slot_bytes) {}

  void pack(const View& from, Range range, std::byte* to) override {
    kernels_.pack(from, range, to);
  }
  void pack_for_peer(const View& from, Range range, std::byte* to) override {
    kernels_.pack_all({{{&from, range, to, /*for_peer=*/true}}});
  }
  void unpack(const std::byte* from, const View& to, Range range) override {
    kernels_.unpack(from, to, range);
  }
  std::byte* staging() override { return slots_.get().data(); }

 private:
  const Kernels& kernels_;
  HostMemory slots_;
};

}  // namespace densecoll
