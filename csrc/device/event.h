#pragma once

#include <c10/core/Event.h>

#include <optional>

#include "base/backoff.h"
#include "device/device_scope.h"

namespace densecoll {

// An event for all that is queued on a stream so far. Any thread may use it.
//
// Each call on a c10::Event ends by restoring the thread's device. On a thread that has chosen
// none, that creates a CUDA context on GPU 0. A DeviceGuard restores the device without creating
// one.
class Event {
 public:
  explicit Event(c10::Stream stream) : device_(stream.device()), event_(stream.device_type()) {
    const c10::DeviceGuard guard(device_);
    event_->record(stream);
  }
  Event(const Event&) = delete;
  Event& operator=(const Event&) = delete;
  ~Event() {
    try {
      const c10::DeviceGuard guard(device_);
      event_.reset();
    } catch (const c10::Error&) {  // The driver has failed, or is shutting down.
    }
  }

  bool reached() const {
    const DeviceScope scope(device_);
    return event_->query();
  }
  // Blocks this thread until the event is reached. Throws if the operation times out or is
  // cancelled, but not within `grace`.
  void await(const OperationContext& context, Timeout grace = {}) const {
    for (Backoff backoff(std::chrono::milliseconds(2)); !reached();) {
      const Clock::duration waited = backoff.pause();
      if (waited >= grace && context.overdue(waited)) {
        context.time_out("work on " + device_.str() + " has not ended.");
      }
    }
  }
  // Makes later work on the stream wait for the event. Does not block.
  void block(c10::Stream stream) const {
    const c10::DeviceGuard guard(device_);
    event_->block(stream);
  }

 private:
  const c10::Device device_;
  std::optional<c10::Event> event_;
};

}  // namespace densecoll
