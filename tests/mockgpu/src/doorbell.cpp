#include "doorbell.h"

#include <fcntl.h>
#include <linux/futex.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <climits>
#include <cstdio>

namespace mockgpu {
namespace {

constexpr int kDoorbells = 1 << 16;
using Doorbell = std::atomic<uint32_t>;  // It publishes all that its ringer did before.

Doorbell* doorbells() {
  static Doorbell* const all = [] {
    constexpr size_t kBytes = kDoorbells * sizeof(Doorbell);
    const std::string path = shared_folder() + "/doorbells";
    const int file = open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0600);
    if (file < 0 || ftruncate(file, kBytes) != 0) {
      perror(path.c_str());
      abort();
    }
    void* const mapped = mmap(nullptr, kBytes, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    close(file);
    return static_cast<Doorbell*>(mapped);
  }();
  return all;
}

}  // namespace

int own_doorbell() {
  static const int own = getpid() % kDoorbells;
  return own;
}

void ring(int doorbell) {
  ++doorbells()[doorbell];
  syscall(SYS_futex, &doorbells()[doorbell], FUTEX_WAKE, INT_MAX);
}

uint32_t rings() {
  return doorbells()[own_doorbell()];
}

void sleep_until_rung(uint32_t seen, Time deadline) {
  const int64_t ns = std::chrono::nanoseconds(deadline.time_since_epoch()).count();
  const timespec until{ns / 1'000'000'000, ns % 1'000'000'000};
  syscall(SYS_futex, &doorbells()[own_doorbell()], FUTEX_WAIT_BITSET, seen,
          deadline == Time::max() ? nullptr : &until, nullptr, FUTEX_BITSET_MATCH_ANY);
}

}  // namespace mockgpu
