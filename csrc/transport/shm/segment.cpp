#include "transport/shm/segment.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <string>
#include <system_error>

namespace densecoll::shm {
namespace {

[[noreturn]] void fail(const char* action, int64_t bytes, int close_first = -1) {
  const int code = errno;
  if (close_first >= 0) close(close_first);
  throw std::system_error(
      code, std::generic_category(),
      std::string("cannot ") + action + " " + std::to_string(bytes) + " bytes of shared memory");
}

// The kernel drops a process's record locks however it ends, and a forked child inherits none.
struct flock lock_of(int rank) {
  struct flock lock{};
  lock.l_type = F_WRLCK;
  lock.l_whence = SEEK_SET;
  lock.l_start = rank;
  lock.l_len = 1;
  return lock;
}

}  // namespace

Segment::Segment(int64_t bytes)
    : bytes_(bytes), descriptor_(memfd_create("densecoll", MFD_CLOEXEC | MFD_ALLOW_SEALING)) {
  if (descriptor_ < 0 || fchmod(descriptor_, 0600) != 0 || ftruncate(descriptor_, bytes) != 0 ||
      fcntl(descriptor_, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) != 0) {
    fail("create", bytes, descriptor_);
  }
  map();
}

Segment::Segment(int descriptor, int64_t bytes)
    : bytes_(bytes), descriptor_(fcntl(descriptor, F_DUPFD_CLOEXEC, 0)) {
  struct stat status;
  if (descriptor_ < 0 || fstat(descriptor_, &status) != 0) fail("open", bytes, descriptor_);
  errno = EINVAL;
  if (status.st_size != bytes) fail("find", bytes, descriptor_);
  map();
}

void Segment::map() {
  void* const mapped = mmap(nullptr, bytes_, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor_, 0);
  if (mapped == MAP_FAILED) fail("map", bytes_, descriptor_);
  madvise(mapped, bytes_, MADV_DONTFORK);
  data_ = static_cast<std::byte*>(mapped);
}

Segment::~Segment() {
  munmap(data_, bytes_);
  close(descriptor_);
}

void Segment::commit(const void* start, int64_t bytes) const {
  while (fallocate(descriptor_, 0, static_cast<const std::byte*>(start) - data_, bytes) != 0) {
    if (errno == EOPNOTSUPP) return;
    if (errno != EINTR) fail("allocate", bytes);
  }
}

void Segment::claim(int rank) const {
  struct flock lock = lock_of(rank);
  if (fcntl(descriptor_, F_SETLK, &lock) != 0) fail("lock", bytes_);
}

std::optional<pid_t> Segment::holder(int rank) const {
  struct flock lock = lock_of(rank);
  if (fcntl(descriptor_, F_GETLK, &lock) != 0) fail("query", bytes_);
  return lock.l_type == F_UNLCK ? std::nullopt : std::optional(lock.l_pid);
}

}  // namespace densecoll::shm
