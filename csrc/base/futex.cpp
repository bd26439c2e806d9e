#include "base/futex.h"

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <climits>

namespace densecoll {

void Futex::Sleeper::sleep(Clock::duration most) const {
  const int64_t ns = std::max<int64_t>(std::chrono::nanoseconds(most).count(), 0);
  const timespec timeout{ns / 1'000'000'000, ns % 1'000'000'000};
  syscall(SYS_futex, &futex_.wakes_, FUTEX_WAIT, seen_, &timeout, nullptr, 0);
}

void Futex::wake_sleepers() {
  ++wakes_;
  syscall(SYS_futex, &wakes_, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
}

}  // namespace densecoll
