#pragma once

#include <atomic>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>

#include "engine/agreement/mismatch.h"
#include "engine/check/message_check.h"
#include "engine/group.h"

namespace densecoll {

// Finds ranks that have made different calls on NCCL, without making a caller wait for its peers. A
// caller only records its call. The watchdog then compares messages, and starts *rounds* of the
// agreement for collectives, on a Group of the checker's own. A mismatch puts the group out of use
// on all ranks, and a process that exits without having raised it has status 1. Any thread may call
// the checker.
//
// If MPI allows no second thread, only the main thread touches the host's group. So it compares
// messages and acts on a mismatch in its later calls, and at exit.
class CallChecker : public std::enable_shared_from_this<CallChecker> {
 public:
  using OnMismatch = std::function<void(const Fault& mismatch)>;

  // `host` is the group for CPU tensors. Returns null if that has ended. After a mismatch,
  // `on_mismatch` runs once on every rank, on any thread. Throws ThreadShortage.
  static std::shared_ptr<CallChecker> create(const std::shared_ptr<Group>& host, std::string name,
                                             OnMismatch on_mismatch);

  // Must precede the first collective. The connection must allow threads. Throws ThreadShortage.
  void compare_over(std::shared_ptr<HostConnection> connection);
  bool compares_collectives();
  void set_timeout(Timeout timeout) { timeout_ = timeout; }

  // These record calls, in their order. `captured` is for one that goes into a CUDA graph, and
  // note_agreed() for one whose arguments the ranks compare before they make it.
  void note(const Call& call, bool captured, bool among_threads);
  uint64_t note_agreed(Operation operation);
  void note(const MessageHeader& header);

  // Returns the `calls` argument of await_barrier(). Only a barrier on NCCL `is_compared`.
  uint64_t note_barrier(bool is_compared);
  // Waits until all calls before the barrier have been compared, and throws unless they matched.
  void await_barrier(uint64_t calls, const OperationContext& context);

  // For waits on the main thread, which may do nothing else for long.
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
  struct Registry;
  using Lock = std::unique_lock<std::mutex>;

  CallChecker(const std::shared_ptr<Group>& host, int rank, std::string name,
              OnMismatch on_mismatch);

  uint64_t add(CallRecord record);
  // Returns whether a barrier or finish() has nothing to wait for, up to so many calls.
  bool poll(std::optional<uint64_t> awaited_calls = {});
  void compare_messages(HostConnection& host);
  void start_round(bool is_awaited, Lock& lock);
  void run_round(OperationContext context, Connection& connection);
  void end_round(const Failure& failure);
  void note_failure(const Fault& reason, bool is_to_be_told);
  void note_mismatch(const std::string& words, bool is_to_be_told = true);
  void act_on_failure(Group* host);
  void await_end();
  bool has_mismatch() const { return failed_ && failure_->kind == Fault::kCallsDiffer; }
  std::string first_call() const;

  const std::weak_ptr<Group> host_;
  const int rank_;
  const std::string name_;
  const OnMismatch on_mismatch_;
  const bool threaded_;
  const unsigned forks_;

  // These publish nothing but themselves.
  std::atomic<Timeout> timeout_{};
  std::atomic<bool> raised_{false};
  std::atomic<bool> ended_{false};
  std::atomic<uint64_t> matched_{0};
  std::atomic<Clock::time_point> next_poll_{};
  std::atomic<bool> failed_{false};  // Publishes the next two.
  Failure failure_;
  bool is_to_be_told_ = false;  // The other ranks must learn of the failure from this one.

  std::mutex mutex_;  // Callers take only this one, so they never wait for a poll.
  std::shared_ptr<Group> rounds_;
  std::deque<CallRecord> calls_;  // Those after the first `matched_`.
  std::vector<MessageHeader> new_messages_;
  bool wants_flush_ = false;
  bool is_in_round_ = false;
  bool has_round_failed_ = false;
  uint64_t offered_ = 0;  // The calls that the current round may compare.
  Clock::time_point next_round_{};
  Failure lost_;  // Why collectives are no longer compared, such as a rank that was killed.
  std::optional<Clock::time_point> closing_deadline_;

  std::mutex poll_mutex_;
  MessageCheck messages_{rank_};
};

}  // namespace densecoll
