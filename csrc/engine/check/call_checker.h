#pragma once

#include <sys/types.h>

#include <atomic>
#include <functional>
#include <memory>
#include <mutex>
#include <variant>

#include "engine/check/collective_check.h"
#include "engine/check/message_check.h"
#include "engine/group.h"

namespace densecoll {

// Finds ranks that have made different calls on NCCL, without making a caller wait for its peers. A
// caller only records its call. One thread, which all groups share, compares the records over each
// group's control channel. A mismatch puts the group out of use on all ranks, and a process that
// exits without having raised that error has status 1. Any thread may call it.
//
// If MPI allows no second thread, the main thread compares in its later calls, and at exit.
class CallChecker {
 public:
  using OnMismatch = std::function<void(const Fault& mismatch)>;

  // `host` is the group for CPU tensors. Returns null if that has ended. After a mismatch,
  // `on_mismatch` runs once on every rank, on any thread. Throws ThreadShortage.
  static std::shared_ptr<CallChecker> create(const std::shared_ptr<Group>& host,
                                             OnMismatch on_mismatch);

  void set_timeout(Timeout timeout) { timeout_ = timeout; }
  // From now on barriers are compared too. All ranks must call it between the same two barriers.
  // The first collective implies it.
  void begin() { begun_ = true; }

  // These record a collective or a message, and must be called in the order of the calls.
  void note(RecentCall call, const std::string& group);
  void note(const MessageHeader& header, const std::string& group);
  // Records a barrier, and returns the `calls` argument of await_barrier().
  uint64_t note_barrier(const std::string& group);
  // Waits until all calls before the barrier have been compared, and throws unless they matched.
  void await_barrier(uint64_t calls, const OperationContext& context);
  // Compares now if MPI allows no checker thread. Waits for the GPU call this, since the main
  // thread may do nothing else.
  void poll_if_unthreaded();

  // This rank's first call that some peer is not known to have made, such as "all_reduce #14".
  std::optional<std::string> first_unmatched();
  // How many collectives all ranks are known to have made alike. Never waits.
  uint64_t matched() const { return matched_; }

  // Why the group is out of use, if it is. The reason may also be a fault of the host's transport.
  Failure failure() const { return failed_ ? failure_ : std::nullopt; }
  // Records that the mismatch is being raised, so that the exit status is left alone.
  void note_raised() { raised_ = true; }
  // Both return the error of a mismatch, which the caller must raise. take_unraised() returns it
  // only if it has not been raised yet, and adds the "densecoll:" prefix.
  Failure take_mismatch();
  Failure take_unraised();

  // After an abort: this rank's calls are neither compared nor waited for any more.
  void give_up();
  // Takes no more calls, and leaves once the peers have matched those so far. Does not wait.
  void close();
  // close(), and then waits for the peers, at most for the timeout or until Ctrl-C.
  void finish();

  // Over all groups of the process.
  static void poll_all_unthreaded();
  static void finish_all();
  static void exit_if_unraised();

 private:
  struct Barrier {};
  using Note = std::variant<RecentCall, MessageHeader, Barrier>;
  struct Registry;

  CallChecker(const std::shared_ptr<Group>& host, OnMismatch on_mismatch);
  uint64_t push(Note note, const std::string& group);
  // Compares what it can, and returns the time until the next poll.
  Timeout poll();
  void compare();
  void leave_if_finished();
  void fail(const Fault& reason);
  bool has_mismatch() const { return failed_ && failure_->kind == Fault::kCallsDiffer; }
  void await_end();
  Fault prefixed_error();
  static void serve();

  const std::weak_ptr<Group> host_;
  const OnMismatch on_mismatch_;
  const bool threaded_;
  const pid_t process_;

  // These publish nothing but themselves.
  std::atomic<Timeout> timeout_{};
  std::atomic<bool> begun_{false};
  std::atomic<bool> closed_{false};
  std::atomic<bool> given_up_{false};
  std::atomic<bool> raised_{false};
  std::atomic<bool> ended_{false};
  std::atomic<uint64_t> matched_{0};
  std::atomic<Clock::time_point> next_poll_{};

  std::atomic<bool> failed_{false};  // Publishes `failure_`.
  Failure failure_;

  std::mutex notes_mutex_;  // Callers take only this one, so they never wait for a poll.
  std::vector<Note> notes_;
  uint64_t collectives_noted_ = 0;
  std::string group_;

  std::mutex poll_mutex_;
  CheckChannel channel_;
  CollectiveCheck collectives_{channel_};
  MessageCheck messages_{channel_};
  std::optional<Clock::time_point> closing_deadline_;
};

}  // namespace densecoll
