#include "transport/mpi/greetings.h"

#include <stdexcept>

#include "transport/backoff.h"

namespace densecoll::mpi {

using namespace std::chrono_literals;

Greetings::Greetings(Communicator& communicator)
    : communicator_(communicator),
      slots_(std::make_unique<std::byte[]>(communicator.size() * kSlotBytes)) {}

Greetings::~Greetings() {
  if (communicator_.retired()) slots_.release();  // MPI may still be sending from them.
}

const std::byte* Greetings::from(int rank) const {
  const int size = communicator_.size();
  return &slots_[(rank - communicator_.rank() + size) % size * kSlotBytes];
}

void Greetings::exchange(const Task& task) {
  const Library& mpi = communicator_.library();
  const int rank = communicator_.rank();
  const int size = communicator_.size();
  for (int held = 1; held < size; held *= 2) {
    const int bytes = std::min(held, size - held) * kSlotBytes;
    const int source = (rank + held) % size;
    const int target = (rank - held + size) % size;
    mpi.check(mpi.Isend(slots_.get(), bytes, mpi.byte, target, kGreetingTag, communicator_.handle(),
                        &sending_),
              "MPI_Isend");
    mpi.check(mpi.Irecv(&slots_[held * kSlotBytes], bytes, mpi.byte, source, kGreetingTag,
                        communicator_.handle(), &receiving_),
              "MPI_Irecv");
    await(receiving_, source, task);
    await(sending_, target, task);
  }
  // A rank that comes late finds the greeting of one that has since given up. Going on would
  // leave it alone in a transfer, which only the watchdog could end.
  check_peers();
}

void Greetings::await(Handle& request, int peer, const Task& task) {
  for (Backoff backoff(2ms); !communicator_.library().test(request);) {
    const Clock::duration waited = backoff.pause();
    if (waited < 1ms) continue;
    if (*task.cancelled) throw std::runtime_error("the group was aborted.");
    check_peers();
    if (std::chrono::floor<Timeout>(waited) >= task.timeout) {
      throw std::runtime_error("reached the timeout of " + in_words(task.timeout) + " on rank " +
                               std::to_string(communicator_.rank()) +
                               ", waiting to hear from rank " + std::to_string(peer) +
                               ". Every rank must make the same calls.");
    }
  }
  request = 0;
}

void Greetings::check_peers() {
  const Library& mpi = communicator_.library();
  int found = 0;
  mpi.check(
      mpi.Iprobe(mpi.any_source, kGaveUpTag, communicator_.handle(), &found, mpi.status_ignore),
      "MPI_Iprobe");
  if (!found) return;
  communicator_.retire();  // That rank has told the others itself.
  throw std::runtime_error("another rank gave this group up, after a timeout or an abort.");
}

void Greetings::give_up() noexcept {
  const Library& mpi = communicator_.library();
  if (receiving_ != 0) mpi.Cancel(&receiving_);
  for (Handle* request : {&receiving_, &sending_}) {
    if (*request != 0) mpi.Request_free(request);
    *request = 0;
  }
  if (communicator_.retired()) return;
  communicator_.retire();
  for (int peer = 0; peer < communicator_.size(); ++peer) {
    Handle request = 0;
    if (peer != communicator_.rank() &&
        mpi.Isend(nullptr, 0, mpi.byte, peer, kGaveUpTag, communicator_.handle(), &request) == 0) {
      mpi.Request_free(&request);
    }
  }
}

}  // namespace densecoll::mpi
