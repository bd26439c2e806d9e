#include "transport/mpi/runtime.h"

#include <fcntl.h>
#include <sys/socket.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <memory>
#include <stdexcept>
#include <thread>

#include "base/backoff.h"
#include "base/shutdown.h"
#include "base/threads.h"
#include "transport/mpi/shared_files.h"
#include "transport/mpi/watch.h"

namespace densecoll::mpi {

using namespace std::chrono_literals;

Runtime& Runtime::load(const std::string& file) {
  static Runtime* const runtime = new Runtime(file);
  return *runtime;
}

bool Runtime::initialized() const {
  int flag = 0;
  library_.Initialized(&flag);
  return flag != 0;
}

bool Runtime::finalized() const {
  int flag = 0;
  library_.Finalized(&flag);
  return flag != 0;
}

void Runtime::start(Timeout timeout, std::function<void()> before_finalize) {
  if (finalized()) throw std::runtime_error("MPI has been finalized, and cannot start again");
  if (pid_ != 0) return;
  int level = 0;
  if (initialized()) {
    library_.Query_thread(&level);
  } else {
    const Watch watch(*this, timeout, "MPI_Init, which needs every rank that the launcher started");
    library_.check(library_.Init_thread(nullptr, nullptr, kThreadMultiple, &level),
                   "MPI_Init_thread");
    ours_ = true;
    at_exit(ExitStep::kEndMpi, [this](int status) { leave(status); });
  }
  unlink_files_of_init();
  pid_ = getpid();
  timeout_ = timeout;
  threaded_ = level == kThreadMultiple;
  library_.Comm_rank(library_.world, &rank_);
  library_.Comm_size(library_.world, &size_);

  // The first thing that MPI_Finalize does is to delete the attributes of MPI_COMM_SELF.
  before_finalize_ = std::move(before_finalize);
  const auto on_delete = [](Handle, int, void* self, void*) {
    const Runtime& runtime = *static_cast<Runtime*>(self);
    if (runtime.pid_ == getpid()) runtime.before_finalize_();
    return 0;
  };
  int (*const never_copy)(Handle, int, void*, void*, void*, int*) =
      [](Handle, int, void*, void*, void*, int* copied) { return *copied = 0; };
  int key = 0;
  library_.check(
      library_.Comm_create_keyval(reinterpret_cast<void*>(never_copy), on_delete, &key, nullptr),
      "MPI_Comm_create_keyval");
  library_.check(library_.Comm_set_attr(library_.self, key, this), "MPI_Comm_set_attr");
}

std::vector<std::string> Runtime::all_gather(const std::string& text, Timeout timeout) const {
  constexpr size_t kSlot = 512;
  auto slots = std::make_unique<char[]>(size_ * kSlot);
  text.copy(&slots[rank_ * kSlot], kSlot - 1);
  Handle request = 0;
  library_.check(library_.Iallgather(library_.in_place, 0, library_.byte, slots.get(), kSlot,
                                     library_.byte, library_.world, &request),
                 "MPI_Iallgather");
  const Clock::time_point began = Clock::now();
  const Clock::time_point deadline = deadline_after(timeout);
  for (Backoff backoff(2ms); !library_.test(request); backoff.pause()) {
    const bool interrupted = ctrl_c_ends_wait(began);
    if (!interrupted && Clock::now() <= deadline) continue;
    slots.release();  // A collective cannot be cancelled, so MPI may yet write here.
    throw std::runtime_error(
        (interrupted ? "was interrupted" : "reached the timeout of " + in_words(timeout)) +
        " before every rank had called init_process_group");
  }
  std::vector<std::string> texts;
  for (int rank = 0; rank < size_; ++rank) texts.emplace_back(&slots[rank * kSlot], kSlot);
  for (std::string& slot : texts) slot.erase(std::min(slot.find('\0'), slot.size()));
  return texts;
}

void Runtime::watch(Timeout timeout, const std::string& doing,
                    const std::function<void()>& action) const {
  const Watch watch(*this, timeout, doing.c_str());
  action();
}

void Runtime::abort(const std::string& cause, int status) const {
  std::fprintf(stderr, "%s\n", cause.c_str());
  std::fflush(nullptr);
  unlink_all_files();  // Another rank's abort may end this one during the pause below.
  // The launcher drops what it has not yet forwarded, and other ranks may have errors to print.
  std::this_thread::sleep_for(500ms);
  // MPI_Abort itself can block, on a lock that a stuck call holds.
  try_thread("densecoll-exit", [status] {
    std::this_thread::sleep_for(5s);
    std::_Exit(status);
  });
  if (pid_ == getpid() && !finalized()) library_.Abort(library_.world, status);
  std::_Exit(status);
}

void Runtime::leave(int status) const {
  if (finalized()) return;
  // Finalizing would wait for ranks that may be waiting for this one.
  if (status != 0) {
    abort("densecoll: MPI rank " + std::to_string(rank_) + " is exiting with status " +
              std::to_string(status) + ", which ends the job.",
          status);
  }
  finalize(std::max(timeout_, kLeavingTimeout), "waiting for the other ranks to exit");
}

void Runtime::finalize(Timeout timeout, const std::string& doing) const {
  if (getpid() != pid_ || finalized()) return;
  const Watch watch(*this, timeout, doing.c_str());
  before_finalize_();
  library_.Finalize();
}

void abort_on_failure(int pmi) {
  at_exit(ExitStep::kTellLauncher, [hydra = fcntl(pmi, F_DUPFD_CLOEXEC, 0)](int status) {
    if (status == 0) return;
    std::this_thread::sleep_for(500ms);  // Other ranks may have errors to print.
    const std::string request = "cmd=abort exitcode=" + std::to_string(status) + "\n";
    send(hydra, request.data(), request.size(), MSG_NOSIGNAL);
  });
}

}  // namespace densecoll::mpi
