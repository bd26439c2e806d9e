#include "engine/p2p/progress_engine.h"

#include <thread>
#include <utility>

#include "base/shutdown.h"
#include "base/threads.h"

namespace densecoll {
namespace {

using namespace std::chrono_literals;

// Waking the background thread for each message would cost a blocking call more than the message
// does. So while messages come, the thread polls, and takes over if nobody waits. Each poll takes a
// core from the program, so they grow rarer while the thread is not needed.
constexpr Clock::duration kShortestPoll = 250us, kLongestPoll = 2ms;
constexpr auto kLongestIdling = 25ms;

// A wait yields its core only after the time that a packet takes between two cores.
constexpr auto kSpinning = 5us;

// Set on the background thread, and while the process exits.
thread_local bool outside_program = false;
}  // namespace

ProgressEngine::ProgressEngine(std::shared_ptr<HostConnection> connection, void (*meanwhile)(),
                               std::function<void(const Fault&)> on_failure)
    : rank_(connection->rank()),
      limits_(connection->message_limits()),
      meanwhile_(meanwhile),
      on_failure_(std::move(on_failure)),
      connection_(std::move(connection)),
      matcher_(std::in_place, *connection_, ended_) {}

ProgressEngine::~ProgressEngine() {
  if (connection_) leave(matcher_->idle() ? Failure() : was_aborted(rank_));
}

// Takes the mutex ahead of the threads in work(). They release it only for an instant, which a
// thread that sleeps on it would miss.
ProgressEngine::Lock ProgressEngine::enter() {
  ++contenders_;
  Lock lock(mutex_);
  --contenders_;
  return lock;
}

void ProgressEngine::leave(const Failure& reason) {
  connection_->leave(kMessages, reason);
  failure_ = reason;
  if (reason) matcher_->fail_all(*reason);
  matcher_.reset();
  std::exchange(connection_, nullptr)->futex().wake();
  changed_.notify_all();
}

// Runs an action on the matcher, and returns its result. An exception fails the group.
bool ProgressEngine::attempt(Lock& lock, const auto& action) {
  if (!connection_) return false;
  try {
    const bool moved = action();
    flushed_ = connection_->control().is_flushed();
    if (!closed_ || !matcher_->idle()) return moved;
    // The peers are told at once. The engine stays to move its last packets, as nothing else would.
    flushed_ || is_exiting_ ? leave({}) : connection_->leave(kMessages, {});
    return moved;
  } catch (const std::exception& error) {
    leave(fault_of(error));
    lock.unlock();
    on_failure_(fault_of(error));
    lock.lock();
    return true;
  }
}

bool ProgressEngine::progress_once(Lock& lock) {
  return attempt(lock, [&] {
    const bool packets = matcher_->exchange_packets();
    const bool chunks = matcher_->move_chunks();
    if (const Clock::time_point now = Clock::now();
        now - inspected_ >= matcher_->inspection_interval()) {
      matcher_->inspect(inspected_ = now);
    }
    return packets || chunks;
  });
}

// Runs the `done` of ended messages. Without a background thread that includes the program's
// callbacks, so they go one at a time, and one that waits for another message still finds it here.
void ProgressEngine::deliver(Lock& lock) {
  while (!ended_.empty()) {
    const MessagePtr message = std::move(ended_.front());
    ended_.pop_front();
    if (connection_) connection_->futex().wake();  // For another thread that waits for it.
    lock.unlock();
    message->done(*message);
    std::tuple held(std::exchange(message->done, nullptr), std::move(message->memory),
                    std::move(message->stager));
    drop(held);
    lock.lock();
  }
}

// Makes progress until enough() or the deadline. Yields for a while after each event, and then
// sleeps.
void ProgressEngine::work(Lock& lock, Clock::time_point deadline, const auto& enough) {
  const Clock::time_point began = Clock::now();
  bool is_drowsy = false;
  for (Clock::time_point last_moved = began; connection_ && !enough();) {
    const std::shared_ptr<HostConnection> sleeps_on = is_drowsy ? connection_ : nullptr;
    std::optional<Futex::Sleeper> sleeper;
    if (sleeps_on) sleeper.emplace(sleeps_on->futex());
    const bool moved = progress_once(lock);
    deliver(lock);
    if (!connection_ || enough()) return;
    const Clock::time_point now = Clock::now();
    if (now >= deadline) return;
    if (moved) last_moved = now;
    const Clock::duration still = now - last_moved;
    const bool polled = limits_.polled || matcher_->awaits_device();
    // Most MPIs move data only while they are polled.
    const auto awake = limits_.polled && matcher_->transferring() ? 100ms : polled ? 2ms : 300us;
    is_drowsy = still > awake;
    const Clock::time_point awaited = outside_program ? matcher_->awaited_since() : began;
    lock.unlock();
    if (meanwhile_) meanwhile_();
    const bool interrupted = awaited < now && ctrl_c_ends_wait(awaited);
    if (sleeper && is_drowsy) {
      const Clock::duration pause =
          polled ? std::min<Clock::duration>(still / 32, 5ms) : Matcher::kInspection;
      sleeper->sleep(std::min(pause, deadline - now));
    } else if (still > kSpinning) {
      std::this_thread::yield();
    }
    while (contenders_ > 0) std::this_thread::yield();
    lock.lock();
    if (interrupted) {
      attempt(lock, [&]() -> bool { throw std::runtime_error(was_interrupted(rank_)); });
    }
  }
}

void ProgressEngine::post(const MessagePtr& message) {
  Lock lock = enter();
  if (failure_ || closed_) {
    message->failure =
        message->prefix() + (failure_ ? out_of_use(*failure_) : Fault("the group was destroyed."));
    message->over = true;
    ended_.push_back(message);
  } else {
    // Threads are started first, so that a message is never posted if that throws.
    connection_->start_threads();
    if (threaded_ && !has_thread_) {
      start_thread("densecoll-p2p", server()).detach();
      has_thread_ = true;
    }
    ++posted_;
    attempt(lock, [&] {
      matcher_->add(message);
      return matcher_->exchange_packets();
    });
  }
  deliver(lock);
  ensure_progress();
}

void ProgressEngine::watch(Message& message) {
  const Lock lock = enter();
  if (message.watched) return;
  message.watched = Clock::now();
  message.moved = true;
}

bool ProgressEngine::wait(const Message& message, Clock::time_point deadline) {
  Lock lock = enter();
  ++waiters_;
  work(lock, deadline, [&] { return message.over.load(); });
  --waiters_;
  deliver(lock);
  ensure_progress();
  return message.over;
}

void ProgressEngine::poll() {
  if (threaded_) return;
  Lock lock = enter();
  progress_once(lock);
  deliver(lock);
}

bool ProgressEngine::advance_quietly() {
  Lock lock = enter();
  return !threaded_ && busy() && progress_once(lock);
}

Failure ProgressEngine::fate(int peer) {
  Lock lock = enter();
  Failure found;
  progress_once(lock);
  attempt(lock, [&] { return (found = connection_->control().fate(peer, kMessages)).has_value(); });
  ensure_progress();
  return found;
}

std::vector<AwaitedMessage> ProgressEngine::awaited() {
  const Lock lock = enter();
  return connection_ ? matcher_->awaited() : std::vector<AwaitedMessage>();
}

void ProgressEngine::ensure_progress() {
  if (is_parked_) changed_.notify_all();
  if (!threaded_ || (!busy() && ended_.empty())) return;
  // A sleeping thread has not seen the latest message.
  if (connection_) connection_->futex().wake();
  // post() has started the thread for any pending message. It is needed here only for the last
  // packets, which the next call or the exit also moves, so it may fail to start.
  has_thread_ = has_thread_ || try_thread("densecoll-p2p", server());
}

// The delay begins here, since the program may end before the thread has been scheduled.
std::function<void()> ProgressEngine::server() {
  return [self = shared_from_this(), delay = ExitDelay(ExitDelay::kPendingCall)] { self->serve(); };
}

void ProgressEngine::serve() {
  outside_program = true;
  Lock lock(mutex_);
  const auto unneeded = [&] { return !busy() || waiters_ > 0; };
  Clock::duration idle{}, pause = kShortestPoll;
  while ((connection_ && idle < kLongestIdling) || busy() || !ended_.empty()) {
    const uint64_t posted = posted_;
    work(lock, Clock::time_point::max(), unneeded);
    deliver(lock);
    if (idle >= kLongestIdling && busy() && waiters_ > 0) {
      // A waiting thread is making progress. This one stays, since another might fail to start
      // later.
      is_parked_ = true;
      changed_.wait(lock);
      is_parked_ = false;
    } else {
      changed_.wait_for(lock, pause);
    }
    idle = posted == posted_ && unneeded() ? idle + pause : Clock::duration();
    pause = unneeded() ? std::min(2 * pause, kLongestPoll) : kShortestPoll;
  }
  has_thread_ = false;
}

void ProgressEngine::close() {
  Lock lock = enter();
  if (std::exchange(closed_, true)) return;
  attempt(lock, [&] {
    matcher_->close();
    return false;
  });
  ensure_progress();
}

void ProgressEngine::fail(const Fault& reason) {
  const Lock lock = enter();
  if (connection_) leave(reason);
  ensure_progress();  // The caller may be in no state to take the GIL.
}

void ProgressEngine::await_closed() {
  Lock lock = enter();
  is_exiting_ = true;
  const bool was_outside = std::exchange(outside_program, true);
  ++waiters_;
  work(lock, Clock::time_point::max(), [] { return false; });
  --waiters_;
  outside_program = was_outside;
}

}  // namespace densecoll
