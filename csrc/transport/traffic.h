#pragma once

#include <atomic>
#include <cstdint>

namespace densecoll {

// A total that one thread at a time adds to, and any may read. It publishes nothing but itself.
class Tally {
 public:
  void operator+=(int64_t amount) { total_.store(get() + amount, std::memory_order_relaxed); }
  int64_t get() const { return total_.load(std::memory_order_relaxed); }

 private:
  std::atomic<int64_t> total_{0};
};

// The bytes that one rank has moved over one transport, for collectives.info().
struct Traffic {
  Tally packed;          // Read from or written to views that are not in wire order.
  Tally passed_through;  // Sent from or received into a tensor's own memory.
  Tally staged;          // Put in this rank's workspace.
};

}  // namespace densecoll
