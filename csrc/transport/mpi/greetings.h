#pragma once

#include <memory>
#include <span>

#include "transport/mpi/communicator.h"
#include "transport/transport.h"

namespace densecoll::mpi {

// Gathers every rank's greeting in ceil(log2(size)) steps, by Bruck's algorithm. It is made of
// plain messages in our own memory, so unlike an MPI collective it can be given up.
class Greetings {
 public:
  explicit Greetings(Communicator& communicator);
  ~Greetings();

  std::span<std::byte> mine() { return {slots_.get(), kSlotBytes}; }
  const std::byte* from(int rank) const;
  void exchange(const Task& task);
  // Makes the peers' exchanges throw.
  void give_up() noexcept;

 private:
  // A record and 64 bytes of data: a loss, a norm or a size needs no second exchange.
  static constexpr size_t kSlotBytes = kRecordBytes + 64;

  void await(Handle& request, int peer, const Task& task);
  void check_peers();

  Communicator& communicator_;
  std::unique_ptr<std::byte[]> slots_;  // Slot i is that of rank + i, modulo size.
  Handle receiving_ = 0;
  Handle sending_ = 0;
};

}  // namespace densecoll::mpi
