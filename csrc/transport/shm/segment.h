#pragma once

#include <sys/types.h>

#include <cstddef>
#include <cstdint>
#include <optional>

namespace densecoll::shm {

// Memory that the ranks of one group share. It is a memfd, so it has no name that could be left
// behind or opened by another user, takes no room in /dev/shm, and ends with its last holder. It
// starts as zeros, and is not mapped in forked children. Any thread may use it.
//
// All functions throw std::system_error.
class Segment {
 public:
  explicit Segment(int64_t bytes);
  // Maps the segment that another process made. The descriptor stays the caller's.
  Segment(int descriptor, int64_t bytes);
  Segment(const Segment&) = delete;
  Segment& operator=(const Segment&) = delete;
  ~Segment();

  int descriptor() const { return descriptor_; }
  std::byte* data() const { return data_; }

  // Allocates pages now. Touching one that cannot be had would raise SIGBUS.
  void commit(const void* start, int64_t bytes) const;

  // Marks a rank as living in this process, for as long as it has the segment.
  void claim(int rank) const;
  // The process that has claimed a rank, if that is alive and is not this one. Its id is 0 if it is
  // in another PID namespace.
  std::optional<pid_t> holder(int rank) const;

 private:
  void map();

  const int64_t bytes_;
  int descriptor_ = -1;
  std::byte* data_ = nullptr;
};

}  // namespace densecoll::shm
