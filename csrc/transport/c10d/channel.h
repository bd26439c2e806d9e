#pragma once

#include <torch/csrc/distributed/c10d/Backend.hpp>

namespace densecoll {

// One of torch's own backends, gloo or NCCL, as a carrier of raw memory on one device.
//
// It asks nothing of gloo that NCCL would refuse: each tensor is one contiguous run, on the one
// device, and is never empty; no rank sends to itself; a receive names its source.
class Channel {
 public:
  using Handle = c10::intrusive_ptr<c10d::Work>;

  Channel(c10::intrusive_ptr<c10d::Backend> backend, c10::Device device)
      : backend_(std::move(backend)), device_(device) {}

  c10d::Backend& backend() const { return *backend_; }

  // NCCL ignores tags, and matches messages by their order alone.
  Handle send(int peer, const std::byte* data, int64_t bytes, int tag = 0) const;
  Handle receive(int peer, std::byte* into, int64_t bytes, int tag = 0) const;

 private:
  at::Tensor wrap(const std::byte* data, int64_t count, at::ScalarType type = at::kByte) const;

  c10::intrusive_ptr<c10d::Backend> backend_;
  c10::Device device_;
};

}  // namespace densecoll
