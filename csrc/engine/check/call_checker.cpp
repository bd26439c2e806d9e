#include "engine/check/call_checker.h"

#include <unistd.h>

#include <cstdio>
#include <thread>

#include "base/backoff.h"
#include "base/process.h"
#include "base/threads.h"

namespace densecoll {
namespace {

// Waking the thread would cost a caller a system call, so the thread polls at these intervals.
constexpr Timeout kPollInMidPacket{1};
constexpr Timeout kPollWhileComparing{10};
constexpr Timeout kPollWhileIdle{100};

}  // namespace

struct CallChecker::Registry {
  std::mutex mutex;
  std::vector<std::shared_ptr<CallChecker>> checkers;
  bool has_thread = false;

  // An ended checker is kept only for a mismatch that has not been raised yet.
  std::vector<std::shared_ptr<CallChecker>> all() {
    const std::lock_guard lock(mutex);
    std::erase_if(checkers, [](const auto& checker) {
      return checker->ended_ && !(checker->has_mismatch() && !checker->raised_);
    });
    return checkers;
  }
};

CallChecker::CallChecker(const std::shared_ptr<Group>& host, OnMismatch on_mismatch)
    : host_(host),
      on_mismatch_(std::move(on_mismatch)),
      threaded_(host->is_threaded()),
      process_(getpid()),
      channel_(host->connection()) {}

std::shared_ptr<CallChecker> CallChecker::create(const std::shared_ptr<Group>& host,
                                                 OnMismatch on_mismatch) {
  if (!host->connection()) return nullptr;
  Registry& registry = process_state<Registry>();
  const std::lock_guard lock(registry.mutex);
  if (host->is_threaded() && !registry.has_thread) {
    start_thread("densecoll-check", serve).detach();
    registry.has_thread = true;
  }
  return registry.checkers.emplace_back(new CallChecker(host, std::move(on_mismatch)));
}

void CallChecker::serve() {
  Registry& registry = process_state<Registry>();
  const auto needs_thread = [](const auto& each) { return each->threaded_ && !each->ended_; };
  while (true) {
    Timeout pause = kPollWhileIdle;
    for (const auto& checker : registry.all()) {
      if (needs_thread(checker)) pause = std::min(pause, checker->poll());
    }
    std::this_thread::sleep_for(pause);
    const std::lock_guard lock(registry.mutex);
    registry.has_thread = std::ranges::any_of(registry.checkers, needs_thread);
    if (!registry.has_thread) return;
  }
}

uint64_t CallChecker::push(Note note, const std::string& group) {
  std::unique_lock lock(notes_mutex_);
  if (ended_ || closed_) return 0;
  if (group_.empty()) group_ = group;
  const uint64_t calls = collectives_noted_ += std::holds_alternative<RecentCall>(note);
  notes_.push_back(std::move(note));
  lock.unlock();
  poll_if_unthreaded();
  return calls;
}

void CallChecker::note(RecentCall call, const std::string& group) {
  begin();
  push(std::move(call), group);
}

void CallChecker::note(const MessageHeader& header, const std::string& group) {
  if (header.peer != channel_.rank()) push(header, group);
}

// Until the first collective, some ranks may have no checker, since they have used no GPU.
uint64_t CallChecker::note_barrier(const std::string& group) {
  const uint64_t calls = push(Barrier(), group);
  return begun_ ? push(RecentCall::of_agreed(Operation::kBarrier), group) : calls;
}

void CallChecker::await_barrier(uint64_t calls, const OperationContext& context) {
  for (Backoff backoff(std::chrono::milliseconds(2));;) {
    poll();
    if (const Failure reason = failure()) throw_fault(*reason);
    const bool is_overdue = context.overdue(backoff.pause());
    const std::lock_guard lock(poll_mutex_);
    if (failed_) continue;
    if (ended_ || given_up_) return;
    if (const std::optional<int> lost = collectives_.lost_before(calls)) {
      throw std::runtime_error("rank " + std::to_string(*lost) +
                               " was killed, or has given the group up.");
    }
    if (collectives_.is_settled(calls) && messages_.is_flushed() && channel_.is_flushed()) return;
    if (!is_overdue) continue;
    const std::vector<int> late = collectives_.late_ranks();
    context.time_out(late.empty() ? "not all ranks have arrived." : never_arrived(late));
  }
}

// A checker with no thread learns of the peers' calls only when this rank makes its next one.
std::optional<std::string> CallChecker::first_unmatched() {
  const std::lock_guard lock(poll_mutex_);
  if (!threaded_ || ended_ || given_up_ || collectives_.is_settled()) return std::nullopt;
  return collectives_.first_unsettled();
}

void CallChecker::poll_if_unthreaded() {
  if (!threaded_ && Clock::now() >= next_poll_.load() && gettid() == process_) poll();
}

void CallChecker::poll_all_unthreaded() {
  for (const auto& checker : process_state<Registry>().all()) checker->poll_if_unthreaded();
}

Timeout CallChecker::poll() {
  const std::lock_guard lock(poll_mutex_);
  if (ended_) return kPollWhileIdle;
  try {
    compare();
    if (const Failure reason = ended_ ? Failure() : channel_.failure()) fail(*reason);
  } catch (const Mismatch& mismatch) {
    fail({std::string("the ranks made different calls on NCCL. ") + mismatch.what(),
          Fault::kCallsDiffer});
  } catch (const std::exception& error) {
    fail(fault_of(error));
  }
  next_poll_ = Clock::now() + kPollInMidPacket;
  if (channel_.is_in_mid_packet()) return kPollInMidPacket;
  return collectives_.is_settled() && messages_.is_idle() ? kPollWhileIdle : kPollWhileComparing;
}

// The packets are taken before the notes, so the answer to a request covers every call that was
// made before the request came.
void CallChecker::compare() {
  const bool closed = closed_;
  const std::vector<CheckChannel::Packet> packets = channel_.receive();
  std::vector<Note> notes;
  {
    const std::lock_guard lock(notes_mutex_);
    notes.swap(notes_);
  }
  if (given_up_) collectives_.leave(/*in_order=*/false);
  for (Note& note : notes) {
    if (auto* const call = std::get_if<RecentCall>(&note)) {
      collectives_.add(std::move(*call));
    } else if (const auto* const message = std::get_if<MessageHeader>(&note)) {
      messages_.add(*message);
    } else {
      messages_.request_flush();
    }
  }
  for (const CheckChannel::Packet& packet : packets) {
    packet.kind < CheckChannel::Kind::kMessages ? collectives_.receive(packet)
                                                : messages_.receive(packet);
  }
  if (closed && !closing_deadline_) {
    closing_deadline_ = deadline_after(timeout_);
    messages_.request_flush();
  }
  messages_.advance();
  collectives_.advance(/*barriers_may_pass=*/messages_.is_flushed());
  matched_ = collectives_.matched();
  channel_.flush();
  if (closed) leave_if_finished();
}

void CallChecker::leave_if_finished() {
  const bool is_late = Clock::now() >= *closing_deadline_;
  if (!collectives_.is_settled()) {
    if (!is_late) return;
    throw Mismatch("Rank " + std::to_string(channel_.rank()) + " reached the timeout of " +
                   in_words(timeout_) + " waiting for all others to call " +
                   collectives_.first_unsettled() + ".");
  }
  const bool waits = !is_late && !given_up_;
  if (waits && !messages_.is_flushed()) return;
  if (begun_) collectives_.leave(/*in_order=*/true);
  channel_.flush();
  if (waits && !channel_.is_flushed()) return;
  channel_.close({});
  ended_ = true;
}

// The peers are told first. Otherwise they could first get NCCL's own error, which names no cause.
void CallChecker::fail(const Fault& reason) {
  const bool is_mismatch = reason.kind == Fault::kCallsDiffer;
  matched_ = collectives_.matched();
  failure_ = is_mismatch ? reason.cause() : reason;
  const bool is_finder = !channel_.failure();
  channel_.close(failure_);
  if (const auto host = host_.lock(); host && (is_mismatch || is_finder)) host->fail(*failure_);
  failed_ = true;
  if (is_mismatch) {
    // The program may be in a wait for the GPU, and never call the group again.
    if (is_finder) std::fprintf(stderr, "%s\n", prefixed_error().words.c_str());
    on_mismatch_(*failure_);
  }
  ended_ = true;
}

Fault CallChecker::prefixed_error() {
  const std::lock_guard lock(notes_mutex_);
  return "densecoll: " + (group_.empty() ? "" : "in group \"" + group_ + "\", ") + *failure_;
}

Failure CallChecker::take_mismatch() {
  if (!has_mismatch()) return {};
  raised_ = true;
  return failure_;
}

Failure CallChecker::take_unraised() {
  if (process_ != getpid() || !has_mismatch() || raised_.exchange(true)) return {};
  return prefixed_error();
}

void CallChecker::give_up() {
  given_up_ = true;
}

void CallChecker::close() {
  closed_ = true;
}

void CallChecker::await_end() {
  const Clock::time_point began = Clock::now();
  for (Backoff backoff(std::chrono::milliseconds(2)); poll(), !ended_; backoff.pause()) {
    poll_all_unthreaded();
    if (ctrl_c_ends_wait(began)) give_up();
  }
}

// A peer with no thread compares only when it next calls, so waiting for it here could deadlock.
void CallChecker::finish() {
  close();
  if (process_ != getpid()) return;
  threaded_ ? await_end() : poll_if_unthreaded();
}

void CallChecker::finish_all() {
  const auto checkers = process_state<Registry>().all();
  for (const auto& checker : checkers) checker->close();
  for (const auto& checker : checkers) checker->await_end();
}

void CallChecker::exit_if_unraised() {
  for (const auto& checker : process_state<Registry>().all()) {
    const Failure error = checker->take_unraised();
    if (!error) continue;
    std::fprintf(stderr, "%s Rank %d exits with status 1.\n", error->words.c_str(),
                 checker->channel_.rank());
    std::fflush(nullptr);
    std::_Exit(1);
  }
}

}  // namespace densecoll
