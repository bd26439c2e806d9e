#include "transport/mpi/communicator.h"

#include <algorithm>
#include <stdexcept>

#include "transport/mpi/watchdog.h"

namespace densecoll::mpi {

Communicator::Communicator(const Runtime& runtime, const std::vector<int>& members, int tag,
                           Timeout timeout)
    : runtime_(runtime), size_(static_cast<int>(members.size())) {
  // An error on MPI_COMM_WORLD would be fatal, so nothing doubtful gets that far.
  std::vector<int> sorted = members;
  std::ranges::sort(sorted);
  if (!std::ranges::binary_search(sorted, runtime.rank()) || sorted.front() < 0 ||
      sorted.back() >= runtime.size() || std::ranges::adjacent_find(sorted) != sorted.end()) {
    throw std::runtime_error("the group's ranks are not distinct ranks of one MPI job");
  }
  const Library& mpi = library();
  Handle everyone = 0;
  Handle group = 0;
  mpi.check(mpi.Comm_group(mpi.world, &everyone), "MPI_Comm_group");
  mpi.check(mpi.Group_incl(everyone, size_, members.data(), &group), "MPI_Group_incl");
  const Watch watch(runtime, timeout, [] { return "densecoll: creating a group: "; });
  const int code = mpi.Comm_create_group(mpi.world, group, tag, &handle_);
  mpi.Group_free(&group);
  mpi.Group_free(&everyone);
  mpi.check(code, "MPI_Comm_create_group");
  mpi.Comm_set_errhandler(handle_, mpi.errors_return);
  mpi.Comm_rank(handle_, &rank_);
}

Communicator::~Communicator() {
  if (!retired_ && !runtime_.finalized()) library().Comm_free(&handle_);
}

}  // namespace densecoll::mpi
