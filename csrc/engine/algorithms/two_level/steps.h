#pragma once

#include <functional>
#include <utility>

#include "engine/algorithms/two_level/host.h"

namespace densecoll {

// A rail's steps on the network, which stays busy while the host works in shared memory.
class NetworkSteps : public Pipeline {
 public:
  NetworkSteps(const Collective& c, const Host& host) : Pipeline(c.ranks), c_(c), host_(host) {}

  int parity() const { return lane().index(); }

  // These two add to the next step. The peer is the same rail of the host `shift` places on.
  void send(int shift, const std::byte* data, int64_t bytes) {
    if (bytes > 0) lane().send(host_.counterpart(shift), data, bytes);
    largest_ = std::max(largest_, bytes);
  }
  void receive(int shift, std::byte* into, int64_t bytes) {
    if (bytes > 0) lane().receive(host_.counterpart(shift), into, bytes);
    largest_ = std::max(largest_, bytes);
  }

  void launch(std::function<void()> then = [] {}) {
    c_.note_chunk(steps(), std::exchange(largest_, 0));
    Pipeline::launch(std::move(then));
  }

 private:
  const Collective& c_;
  const Host& host_;
  int64_t largest_ = 0;
};

}  // namespace densecoll
