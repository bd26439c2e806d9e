#pragma once

#include <optional>
#include <vector>

#include "device/gpu.h"

namespace densecoll {

// The staging memory of one lane on a GPU, for collectives that the host does not wait for. Each
// does all its work on one stream, or joins it to that one, but they need not share a stream. One
// thread at a time may use it.
class StreamWorkspace {
 public:
  StreamWorkspace(const Gpu& gpu, int64_t bytes) : gpu_(gpu), bytes_(bytes) {}

  int64_t bytes() const { return bytes_; }

  // The stream must be current from begin() to end().
  void begin(c10::Stream stream) { stream_ = stream; }
  void end();

  // What does not fit, and everything that a graph captures, is allocated for the occasion. A graph
  // may be replayed at any time, so it can share nothing with the group's other collectives.
  std::byte* borrow(int64_t bytes);
  bool has_lent(const std::byte* data) const;
  void release();

 private:
  const Gpu gpu_;
  const int64_t bytes_;
  c10::Storage memory_;
  std::optional<c10::Event> last_use_;

  std::optional<c10::Stream> stream_;
  bool in_use_ = false;
  int64_t lent_ = 0;
  std::vector<c10::Storage> occasional_;
};

}  // namespace densecoll
