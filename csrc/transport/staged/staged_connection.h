#pragma once

#include <functional>
#include <memory>

#include "transport/connection.h"

namespace densecoll {

// Moves a GPU's chunks over a host connection, which knows nothing of streams. Each step waits
// until the kernels before it have finished. An instance serves one thread for one collective,
// whose headers go over the host connection itself.
class StagedConnection final : public Connection, private NativeCollectives {
 public:
  struct Setup {
    // Whether the host connection takes device pointers. If so the workspace is on the GPU, and
    // otherwise it is pinned, and all data goes through it.
    bool device_pointers;
    int64_t most_bytes;
    std::span<std::byte> workspace;  // Of workspace_bytes(host, most_bytes).
    std::function<void()> await_kernels;
  };

  // The size of the workspace, given the most that the user allows.
  static int64_t workspace_bytes(const Connection& host, int64_t most);

  StagedConnection(Connection& host, Setup setup);

  std::byte* acquire(Channel channel, int64_t bytes) override {
    return arena_.acquire(channel == kScratch ? 0 : channel, bytes);
  }
  void start(Channel lane, std::span<Transfer> transfers) override;
  void wait(Channel lane, std::span<Transfer> transfers) override { host_.wait(lane, transfers); }
  void release(Channel channel) override;

 private:
  void start_native(Channel lane, const NativeCall& call) override;

  Connection& host_;
  const std::function<void()> await_kernels_;
  Arena arena_;
  std::unique_ptr<StagedConnection> within_host_;  // In a cluster.
};

}  // namespace densecoll
