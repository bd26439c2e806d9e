#include "transport/mpi/communicator.h"

#include <algorithm>
#include <mutex>
#include <stdexcept>

#include "base/process.h"
#include "transport/mpi/watch.h"

namespace densecoll::mpi {
namespace {

// A private copy of MPI_COMM_WORLD. The first group of the whole job makes it, and it lasts until
// MPI is finalized.
struct WholeJob {
  std::mutex mutex;
  const Library* mpi = nullptr;
  Handle copy = 0;
  Handle barrier = 0;
  bool all_finalizing = false;
};

// The communicator that ours are made from. In Open MPI, making one sends ordinary messages on it,
// which a user's wildcard receive on MPI_COMM_WORLD would take.
Handle whole_job_parent(const Library& mpi, bool whole_job) {
  WholeJob& job = process_state<WholeJob>();
  const std::lock_guard lock(job.mutex);
  if (job.copy == 0 && whole_job) {
    mpi.check(mpi.Comm_dup(mpi.world, &job.copy), "MPI_Comm_dup");
    mpi.Comm_set_errhandler(job.copy, mpi.errors_return);
    job.mpi = &mpi;
  }
  return job.copy != 0 ? job.copy : mpi.world;
}

}  // namespace

bool all_ranks_are_finalizing() noexcept {
  WholeJob& job = process_state<WholeJob>();
  const std::lock_guard lock(job.mutex);
  if (job.copy == 0 || job.all_finalizing) return true;
  int done = 0;
  const bool failed = (job.barrier == 0 && job.mpi->Ibarrier(job.copy, &job.barrier) != 0) ||
                      job.mpi->Test(&job.barrier, &done, job.mpi->status_ignore) != 0;
  return job.all_finalizing = failed || done;
}

Communicator::Communicator(const Runtime& runtime, Handle parent, const std::vector<int>& members,
                           int tag, Timeout timeout)
    : runtime_(runtime), size_(static_cast<int>(members.size())) {
  // An error on MPI_COMM_WORLD would be fatal, so nothing doubtful gets that far.
  const Library& mpi = library();
  int rank = runtime.rank();
  int size = runtime.size();
  if (parent != 0) {
    mpi.Comm_rank(parent, &rank);
    mpi.Comm_size(parent, &size);
  }
  std::vector<int> sorted = members;
  std::ranges::sort(sorted);
  if (!std::ranges::binary_search(sorted, rank) || sorted.front() < 0 || sorted.back() >= size ||
      std::ranges::adjacent_find(sorted) != sorted.end()) {
    throw std::runtime_error("the group's ranks are not distinct ranks of one MPI job");
  }
  const Watch watch(runtime, timeout, "creating a group");
  const Handle job = parent != 0 ? parent : whole_job_parent(mpi, size_ == size);
  Handle everyone = 0;
  Handle group = 0;
  // MVAPICH crashes unless the group comes from the very communicator that is passed with it.
  mpi.check(mpi.Comm_group(job, &everyone), "MPI_Comm_group");
  mpi.check(mpi.Group_incl(everyone, size_, members.data(), &group), "MPI_Group_incl");
  const int code = mpi.Comm_create_group(job, group, tag, &handle_);
  mpi.Group_free(&group);
  mpi.Group_free(&everyone);
  mpi.check(code, "MPI_Comm_create_group");
  mpi.Comm_set_errhandler(handle_, mpi.errors_return);
  mpi.Comm_rank(handle_, &rank_);
}

std::optional<Handle> Communicator::match(Tag tag) const {
  const Library& mpi = library();
  int found = 0;
  Handle message = 0;
  mpi.check(mpi.Improbe(mpi.any_source, tag, handle_, &found, &message, mpi.status_ignore),
            "MPI_Improbe");
  return found ? std::optional(message) : std::nullopt;
}

Communicator::~Communicator() {
  if (!retired_ && !runtime_.finalized()) library().Comm_free(&handle_);
}

}  // namespace densecoll::mpi
