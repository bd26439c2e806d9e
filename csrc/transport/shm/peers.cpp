#include "transport/shm/peers.h"

#include <sys/uio.h>
#include <unistd.h>

#include <cerrno>
#include <random>

namespace densecoll::shm {
namespace {

uint64_t random_word() {
  std::random_device device;
  return uint64_t{device()} << 32 | device();
}

}  // namespace

Peers::Peers(std::shared_ptr<const Segment> mapped, const SegmentLayout& layout, int rank,
             std::vector<int> ranks)
    : segment(std::move(mapped)),
      layout(layout),
      rank(rank),
      size(std::ssize(ranks)),
      group_ranks(std::move(ranks)),
      probe_(random_word()),
      processes_(size) {
  segment->commit(segment->data(), layout.area(0));
  segment->commit(at<void>(layout.area(rank)), layout.metadata_bytes());
  segment->commit(at<void>(layout.written_for(0)), layout.all_counters_bytes());
  if (const int64_t bytes = layout.bytes() - layout.bundles(); rank == 0 && bytes > 0) {
    segment->commit(at<void>(layout.bundles()), bytes);
  }
  segment->claim(rank);
  state(rank).process = getpid();
  state(rank).probe_address = reinterpret_cast<uintptr_t>(&probe_);
  state(rank).probe_value = probe_;
}

bool Peers::identify(bool try_reads) {
  bool readable = try_reads;
  for (int peer = 0; peer < size; ++peer) {
    // The id comes from the kernel, in this process's namespace, and not from the peer.
    const std::optional<pid_t> holder = segment->holder(peer);
    processes_[peer] = {holder.value_or(getpid()), holder.has_value()};
    uint64_t word = 0;
    readable = readable && read(peer, state(peer).probe_address, &word, sizeof word) == 0 &&
               word == state(peer).probe_value;
  }
  return readable;
}

bool Peers::has_died(int peer) const {
  const pid_t process = state(peer).process;
  const bool is_another = processes_[peer].is_another || (process != 0 && process != getpid());
  return is_another && !segment->holder(peer);
}

// A dead peer's id could have been given to another process. The kernel may stop short, at a page
// boundary.
int Peers::read(int peer, uint64_t address, void* into, size_t bytes) const {
  if (has_died(peer)) return ESRCH;
  for (size_t done = 0; done < bytes;) {
    const iovec ours{static_cast<std::byte*>(into) + done, bytes - done};
    const iovec theirs{reinterpret_cast<void*>(address + done), bytes - done};
    const ssize_t count = process_vm_readv(processes_[peer].id, &ours, 1, &theirs, 1, 0);
    if (count <= 0) return count < 0 ? errno : EFAULT;
    done += count;
  }
  return 0;
}

}  // namespace densecoll::shm
