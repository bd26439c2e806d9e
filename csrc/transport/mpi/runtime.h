#pragma once

#include <sys/types.h>

#include <functional>
#include <string>
#include <vector>

#include "base/context.h"
#include "transport/mpi/library.h"

namespace densecoll::mpi {

// This process's MPI, from loading to exit. There is at most one, and it is never destroyed.
// load() and start() are for one thread at a time; any thread may call the rest.
class Runtime {
 public:
  // Loads the library at the first call that succeeds. Later calls return the same runtime.
  static Runtime& load(const std::string& file);

  const Library& library() const { return library_; }
  bool initialized() const;
  bool finalized() const;

  // Initialises MPI unless someone else has, and only then finalises it at exit. Whoever finalises
  // it, before_finalize runs first, while MPI still works. Later calls do nothing.
  void start(Timeout timeout, std::function<void()> before_finalize);

  // Valid after start().
  int rank() const { return rank_; }
  int size() const { return size_; }
  bool threaded() const { return threaded_; }
  bool ours_to_finalize() const { return ours_; }
  // Gathers one short text from each rank of the job, for the rendezvous.
  std::vector<std::string> all_gather(const std::string& text, Timeout timeout) const;

  // Prints the cause, unlinks MPI's files in /dev/shm, and ends the whole job.
  [[noreturn]] void abort(const std::string& cause, int status = 1) const;
  // Both end the job at the timeout, with a message that starts with `doing`. watch() runs MPI
  // calls that cannot be interrupted. finalize() leaves all groups and waits for the other ranks.
  void watch(Timeout timeout, const std::string& doing, const std::function<void()>& action) const;
  void finalize(Timeout timeout, const std::string& doing) const;

 private:
  explicit Runtime(const std::string& file) : library_(file) {}
  void leave(int status) const;

  const Library library_;
  std::function<void()> before_finalize_;
  Timeout timeout_{};
  pid_t pid_ = 0;  // Of the process that called start(), which a forked child is not.
  int rank_ = 0;
  int size_ = 0;
  bool threaded_ = false;
  bool ours_ = false;
};

// For a rank that has not started MPI: if it exits with a status other than 0, this asks Hydra to
// end the job, as MPI_Abort would. Duplicates `pmi`, the connection to Hydra. Call it once.
void abort_on_failure(int pmi);

}  // namespace densecoll::mpi
