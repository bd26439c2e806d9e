#pragma once

#include <span>
#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "transport/transport.h"

namespace densecoll {

// A timeout of gloo's own would close every connection, before the peers could be told why.
inline constexpr std::chrono::hours kGlooForever{24 * 365 * 10};
// The collectives' chunks have tag 0.
enum GlooTag : int { kNoticeTag = 1, kLetterTag, kMailChunkTag, kRollCallTag };

// One of torch's own backends, gloo or NCCL, as a carrier of raw memory on one device.
//
// It asks nothing of gloo that NCCL would refuse: each tensor is one contiguous run, on the one
// device, and is never empty; no rank sends to itself. The tensors do
// not own their memory, so the backend keeps nothing alive.
class Channel {
 public:
  // Null from NCCL for work that it has put on the current stream.
  using Handle = c10::intrusive_ptr<c10d::Work>;

  struct Message {
    int peer;
    std::byte* data;
    int64_t bytes;
    bool outgoing;
  };
  struct Manner {
    bool own_stream;  // The backend's, which first waits for the current one.
    Timeout timeout;
  };

  Channel(c10::intrusive_ptr<c10d::Backend> backend, c10::Device device)
      : backend_(std::move(backend)), device_(device) {}

  c10d::Backend& backend() const { return *backend_; }
  c10::Device device() const { return device_; }

  // NCCL ignores tags, and matches messages by their order alone.
  Handle send(int peer, const std::byte* data, int64_t bytes, int tag = 0) const;
  Handle receive(int peer, std::byte* into, int64_t bytes, int tag = 0) const;
  Handle receive_from_any(std::byte* into, int64_t bytes, int tag) const;  // gloo only.
  // As one group. On NCCL, sends and receives that are started singly would wait for each other.
  Handle exchange(std::span<const Message> messages) const;

  // `mine` may be this rank's own part of `all`, and otherwise must not overlap it.
  Handle all_gather(const std::byte* mine, std::byte* all, int64_t bytes_each, Manner) const;
  Handle reduce_scatter(const std::byte* all, std::byte* mine, int64_t count_each, NativeReduction,
                        Manner) const;
  Handle all_reduce(std::byte* data, int64_t count, NativeReduction, Manner) const;
  Handle reduce(std::byte* data, int64_t count, NativeReduction, int root, Manner) const;
  Handle broadcast(std::byte* data, int64_t bytes, int root, Manner) const;

  // Whether the reductions above may be given this.
  static bool nccl_reduces(Reduction reduction);

 private:
  at::Tensor wrap(const std::byte* data, int64_t count, at::ScalarType type = at::kByte) const;

  c10::intrusive_ptr<c10d::Backend> backend_;
  c10::Device device_;
};

}  // namespace densecoll
