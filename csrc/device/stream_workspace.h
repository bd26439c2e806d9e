#pragma once

#include <optional>
#include <vector>

#include "device/gpu.h"

namespace densecoll {

// The two lanes' staging memory on a GPU, for collectives that the host does not wait for. Each
// does all its work on one stream, or joins it to that one, but they need not share a stream. One
// thread at a time may use it.
class StreamWorkspace {
 public:
  StreamWorkspace(const Gpu& gpu, int64_t lane_bytes) : gpu_(gpu), lane_bytes_(lane_bytes) {}

  // One collective's hold on the workspace. Its stream must be current while this lives.
  class Use {
   public:
    Use(StreamWorkspace& workspace, c10::Stream stream) : shared_(workspace), stream_(stream) {}
    Use(const Use&) = delete;
    Use& operator=(const Use&) = delete;

    int64_t lane_bytes() const { return shared_.lane_bytes_; }
    // What does not fit, and all that a graph captures, is allocated for the occasion. A graph may
    // be replayed at any time, so it can share nothing with the group's other collectives.
    std::byte* borrow(int lane, int64_t bytes);
    bool has_lent(const std::byte* data) const;
    void release(int lane);
    // Once all of the collective is queued.
    void finish();

   private:
    StreamWorkspace& shared_;
    const c10::Stream stream_;
    bool entered_ = false;
    int64_t lent_[2] = {};
    std::vector<c10::Storage> occasional_[2];
  };

 private:
  const Gpu gpu_;
  const int64_t lane_bytes_;
  c10::Storage memory_;
  std::optional<Mark> last_use_;
};

}  // namespace densecoll
