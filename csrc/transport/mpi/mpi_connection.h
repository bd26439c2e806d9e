#pragma once

#include <memory>
#include <vector>

#include "transport/host_connection.h"
#include "transport/mpi/runtime.h"

namespace densecoll::mpi {

struct Membership {
  Handle parent;           // A private communicator that holds all members, or 0 for the whole job.
  std::vector<int> ranks;  // Each member's rank in the parent.
  int tag;                 // The same on all of them, and special to the group.
  bool threaded;           // Whether all of them have MPI_THREAD_MULTIPLE.
  bool within_host;        // Whether they share one host.
};

// Collective over the members, who must all have met in the store: a timeout here ends the job.
std::shared_ptr<HostConnection> connect(const Runtime& runtime, const Membership& membership,
                                        int64_t workspace_bytes, Timeout timeout);

}  // namespace densecoll::mpi
