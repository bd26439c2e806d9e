#include "engine/mail/mailroom.h"

#include <pthread.h>

#include <thread>
#include <utility>

namespace densecoll {
namespace {

using namespace std::chrono_literals;

// Waking the thread for each message would cost a blocking call more than the message does. So
// while messages come, it looks in at this interval, and takes over if nobody waits.
constexpr auto kNap = 250us;
constexpr int kNapsBeforeEnding = 100;

thread_local bool outside_program = false;

}  // namespace

Mailroom::Mailroom(std::shared_ptr<Mail> mail, void (*meanwhile)(),
                   std::function<void(const std::string&)> on_failure)
    : profile_(mail->profile()),
      meanwhile_(meanwhile),
      on_failure_(std::move(on_failure)),
      mail_(std::move(mail)),
      matcher_(std::in_place, *mail_, ended_) {}

Mailroom::~Mailroom() {
  if (mail_) leave(matcher_->idle() ? "" : was_aborted(profile_.rank));
}

// Those who work release the mutex only for an instant, which a sleeping thread would miss.
Mailroom::Lock Mailroom::enter() {
  ++knocking_;
  Lock lock(mutex_);
  --knocking_;
  return lock;
}

void Mailroom::leave(const std::string& reason) {
  mail_->leave(reason);
  if (!reason.empty()) failure_ = reason;
  matcher_->fail_all(reason);
  matcher_.reset();
  std::exchange(mail_, nullptr)->bell().ring();
  changed_.notify_all();
}

// Runs something of the matcher's, and returns its result.
bool Mailroom::attempt(Lock& lock, const auto& action) {
  if (!mail_) return false;
  try {
    const bool moved = action();
    flushed_ = mail_->flushed();
    if (closed_ && matcher_->idle()) leave("");
    return moved;
  } catch (const std::exception& error) {
    leave(error.what());
    lock.unlock();
    on_failure_(error.what());
    lock.lock();
    return true;
  }
}

bool Mailroom::turn(Lock& lock) {
  return attempt(lock, [&] {
    const bool letters = matcher_->exchange_letters();
    const bool chunks = matcher_->move_chunks();
    if (const Clock::time_point now = Clock::now(); now - inspected_ >= Matcher::kInspection) {
      matcher_->inspect(inspected_ = now);
    }
    return letters || chunks;
  });
}

// Once callbacks are stopped, only a call from the program runs them.
// One at a time, so that a `done` which waits for another message finds that one here.
void Mailroom::deliver(Lock& lock, const Message* awaited) {
  // The program may hold a lock that another message's callback needs.
  const auto may_run_here = [&](const MessagePtr& message) {
    return !message->has_callbacks || message.get() == awaited || outside_program || !threaded_ ||
           callbacks_stopped_;
  };
  while (true) {
    const auto next = std::ranges::find_if(ended_, may_run_here);
    if (next == ended_.end()) break;
    MessagePtr message = std::move(*next);
    ended_.erase(next);
    if (mail_) mail_->bell().ring();  // For another thread that waits for it.
    if (callbacks_stopped_ && outside_program) {
      new MessagePtr(std::move(message));
      continue;
    }
    ++in_callbacks_;
    lock.unlock();
    std::exchange(message->done, nullptr)(*message);
    message->memory.reset();
    message->dock.reset();
    message.reset();
    lock.lock();
    --in_callbacks_;
  }
  if (!ended_.empty()) start_thread();
  if (closed_ || callbacks_stopped_) changed_.notify_all();
}

// It yields for a while after anything has happened, and then sleeps.
void Mailroom::work(Lock& lock, Clock::time_point deadline, const auto& enough) {
  const Clock::time_point began = Clock::now();
  for (Clock::time_point last_moved = began; mail_ && !enough();) {
    const uint32_t ticket = mail_->bell().ticket();
    const bool moved = turn(lock);
    if (!ended_.empty()) deliver(lock);
    const Clock::time_point now = Clock::now();
    if (!mail_ || enough() || now >= deadline) return;
    if (moved) last_moved = now;
    const Clock::duration still = now - last_moved;
    const bool polled = profile_.polled || matcher_->awaits_device();
    // Most MPIs move data only while they are polled.
    const auto awake = profile_.polled && matcher_->transferring() ? 100ms : polled ? 2ms : 300us;
    const std::shared_ptr<Mail> sleeps_on = still > awake ? mail_ : nullptr;
    const Clock::time_point awaited = outside_program ? matcher_->awaited_since() : began;
    lock.unlock();
    if (meanwhile_) meanwhile_();
    const bool interrupted = awaited < now && ctrl_c_ends_wait(awaited);
    if (sleeps_on) {
      const Clock::duration nap =
          polled ? std::min<Clock::duration>(still / 32, 5ms) : Matcher::kInspection;
      sleeps_on->bell().sleep(ticket, std::min(nap, deadline - now));
    } else if (still > 1us) {
      std::this_thread::yield();
    }
    while (knocking_ > 0) std::this_thread::yield();
    lock.lock();
    if (interrupted) {
      attempt(lock, [&]() -> bool { throw std::runtime_error(was_interrupted(profile_.rank)); });
    }
  }
}

void Mailroom::post(const MessagePtr& message) {
  Lock lock = enter();
  if (failure_ || closed_) {
    message->failure =
        message->prefix() + (failure_ ? out_of_use(*failure_) : "the group was destroyed.");
    message->over = true;
    ended_.push_back(message);
  } else {
    ++posted_;
    attempt(lock, [&] {
      matcher_->add(message);
      return matcher_->exchange_letters();
    });
  }
  deliver(lock);
  hand_over();
}

void Mailroom::watch(Message& message) {
  const Lock lock = enter();
  if (message.watched) return;
  message.watched = Clock::now();
  message.moved = true;
}

bool Mailroom::wait(const Message& message, Clock::time_point deadline) {
  Lock lock = enter();
  ++waiters_;
  work(lock, deadline, [&] { return message.over.load(); });
  --waiters_;
  deliver(lock, &message);
  hand_over();
  return message.over;
}

void Mailroom::poll() {
  if (threaded_) return;
  Lock lock = enter();
  turn(lock);
  deliver(lock);
}

bool Mailroom::advance_quietly() {
  Lock lock = enter();
  return !threaded_ && busy() && turn(lock);
}

Failure Mailroom::fate(int peer) {
  Lock lock = enter();
  Failure found;
  turn(lock);
  attempt(lock, [&] { return (found = mail_->fate(peer)).has_value(); });
  hand_over();
  return found;
}

void Mailroom::hand_over() {
  if (!threaded_ || (!busy() && ended_.empty())) return;
  if (mail_) mail_->bell().ring();  // Whoever sleeps has not seen the latest.
  start_thread();
}

void Mailroom::start_thread() {
  if (has_thread_) return;
  std::thread(&Mailroom::serve, shared_from_this()).detach();
  has_thread_ = true;
}

void Mailroom::serve() {
  pthread_setname_np(pthread_self(), "densecoll-mail");
  outside_program = true;
  Lock lock(mutex_);
  const auto unneeded = [&] { return !busy() || waiters_ > 0; };
  for (int naps = 0; naps < kNapsBeforeEnding && mail_; ++naps) {
    const uint64_t posted = posted_;
    work(lock, Clock::time_point::max(), unneeded);
    deliver(lock);
    changed_.wait_for(lock, kNap);
    if (posted != posted_ || !unneeded()) naps = 0;
  }
  has_thread_ = false;
  deliver(lock);
}

void Mailroom::close() {
  Lock lock = enter();
  if (std::exchange(closed_, true)) return;
  attempt(lock, [&] {
    matcher_->close();
    return false;
  });
  hand_over();
}

void Mailroom::fail(const std::string& reason) {
  const Lock lock = enter();
  if (mail_) leave(reason);
  hand_over();  // The caller may be in no state to run the user's callbacks.
}

void Mailroom::stop_callbacks(Clock::time_point deadline) {
  Lock lock = enter();
  while (threaded_ && mail_ && !matcher_->idle() && Clock::now() < deadline) {
    changed_.wait_for(lock, 1ms);
  }
  callbacks_stopped_ = true;
  changed_.wait_for(lock, 30s, [&] { return in_callbacks_ == 0; });
}

void Mailroom::await_closed() {
  Lock lock = enter();
  const bool was_outside = std::exchange(outside_program, true);
  ++waiters_;
  work(lock, Clock::time_point::max(), [] { return false; });
  --waiters_;
  outside_program = was_outside;
}

}  // namespace densecoll
