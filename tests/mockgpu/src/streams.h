#pragma once

// Streams that run late. An operation runs when the host waits for it, or else after a delay.
// Vector clocks say what comes before what, so a race is found whichever way it went.

#include <deque>
#include <functional>
#include <memory>

#include "memory.h"

namespace mockgpu {

// For each stream's number, how many of its operations come before.
class Clock {
 public:
  uint64_t of(size_t stream) const { return stream < counts_.size() ? counts_[stream] : 0; }
  void set(size_t stream, uint64_t count);
  void merge(const Clock& other);
  bool covers(const Clock& other) const;
  bool empty() const { return counts_.empty(); }

 private:
  std::vector<uint64_t> counts_;
};

using Action = std::function<void(Accesses&)>;
using Step = std::function<bool(Accesses&)>;  // It is called until it returns true.
using Start = std::function<Step()>;          // It is called at each enqueue, so at each replay.

struct Stream;
struct Graph {
  std::vector<std::pair<std::string, Start>> nodes;
};
struct Capture {
  uint64_t id;
  int mode;
  const void* thread;
  std::vector<Stream*> streams;  // The first one began it.
  Graph* graph = new Graph;
  bool invalid = false, ended = false;
};

struct Operation {
  std::string name;
  Clock after;
  Time due;
  Step step;
  Accesses accesses;
};

struct Stream {
  explicit Stream(int device, int priority = 0) : device(device), priority(priority) {}

  // The clock that the next operation follows: the capture's, while there is one.
  Clock& position() { return capture ? captured : clock; }

  const int device, priority;
  int number = -1;  // A stream gets one with its first operation.
  Clock clock, captured;
  std::deque<Operation> queue;
  std::shared_ptr<Capture> capture;
  int polls = 0;
};

// A null handle is the device's default stream.
Stream& stream_on(int device, void* handle);

void enqueue(Stream& stream, const std::string& name, Start start);
void enqueue_action(Stream& stream, const std::string& name, Action action);
void enqueue_sleep(Stream& stream, std::chrono::nanoseconds length);

// Stalls the stream until mockgpu_release_holds().
void enqueue_hold(Stream& stream);
bool is_behind_a_hold(const Clock& clock);

// Runs operations, or sleeps on the doorbell without the mutex, until the condition holds.
void wait_until(Lock& lock, const std::function<bool()>& condition);

// Waits for the operations. They still race with what the host enqueues later on other streams.
void await(Lock& lock, Clock clock);
// Waits for the operations, which then come before all that the host enqueues.
void synchronize(Lock& lock, Clock clock);
void synchronize_device(Lock& lock, int device);

// Work that is polled ends soon, but the first poll does not hurry it.
bool query(const Clock& clock, int& polls);

// Runs every operation that waits for nothing but its delay.
void settle();

}  // namespace mockgpu
