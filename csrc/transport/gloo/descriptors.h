#pragma once

// gloo's own thread accepts and opens a pair's sockets, and aborts the process if it gets no
// descriptor. So nothing here opens a socket unless that leaves enough for the pairs that are
// connecting, in all of the process's groups.

#include <fcntl.h>
#include <sys/resource.h>

#include <atomic>

namespace densecoll::gloo {

// The sockets that gloo has yet to open.
inline std::atomic<int> promised_descriptors{0};

// Counts without opening any, which could take the last. The highest numbers are given out last.
inline bool has_spare_descriptors(int count = 4) {
  rlimit limit{};
  getrlimit(RLIMIT_NOFILE, &limit);
  count += promised_descriptors;
  for (rlim_t number = limit.rlim_cur; number-- > 0 && count > 0;) {
    count -= fcntl(number, F_GETFD) < 0;
  }
  return count == 0;
}

}  // namespace densecoll::gloo
