#include "streams.h"

#include <signal.h>

#include <algorithm>
#include <optional>
#include <thread>

#include "doorbell.h"

namespace mockgpu {

void Clock::set(size_t stream, uint64_t count) {
  if (stream >= counts_.size()) counts_.resize(stream + 1);
  counts_[stream] = count;
}

void Clock::merge(const Clock& other) {
  for (size_t i = other.counts_.size(); i-- > 0;) set(i, std::max(of(i), other.counts_[i]));
}

bool Clock::covers(const Clock& other) const {
  for (size_t i = 0; i < other.counts_.size(); ++i) {
    if (of(i) < other.counts_[i]) return false;
  }
  return true;
}

namespace {

constexpr size_t kRemembered = 256;  // The operations with which a new one is compared.
// While a wait is ignored, the delay is long enough that the host wins every race.
constexpr std::chrono::milliseconds kDelayWhileIgnoring(500);

struct Ended {
  std::string name;
  int stream;
  uint64_t place;
  Accesses accesses;
};

struct Scheduler {
  std::map<int, Stream> default_streams;
  std::vector<Stream*> streams;  // By their numbers.
  Clock done;                    // What has run.
  Clock wanted;                  // What the host waits for.
  Clock known;                   // What the host has seen to end.
  std::deque<Ended> past;
  std::vector<std::pair<int, uint64_t>> holds;  // The stream and the place of each.
  uint64_t releases = 0;
  Time next_due = Time::max();  // As of the last pass over the streams.
  Time runner_wakes = Time::max();
  int sleeping_hosts = 0;
};
Scheduler& scheduler = *new Scheduler;

// Two operations race if they share a byte, one writes it, and neither comes before the other.
void look_for_races(const Stream& stream, uint64_t place, Operation& operation) {
  if (operation.accesses.empty()) return;
  operation.accesses.normalize();
  for (const Ended& earlier : scheduler.past) {
    if (operation.after.of(earlier.stream) >= earlier.place) continue;
    if (!operation.accesses.conflicts_with(earlier.accesses)) continue;
    fault("race between " + earlier.name + " on stream " + std::to_string(earlier.stream) +
          " and " + operation.name + " on stream " + std::to_string(stream.number));
    break;
  }
  scheduler.past.push_back(
      {std::move(operation.name), stream.number, place, std::move(operation.accesses)});
  if (scheduler.past.size() > kRemembered) scheduler.past.pop_front();
}

bool run_first(Stream& stream) {
  Operation& first = stream.queue.front();
  if (!scheduler.done.covers(first.after)) return false;
  const uint64_t place = scheduler.done.of(stream.number) + 1;
  if (scheduler.wanted.of(stream.number) < place && now() < first.due) {
    scheduler.next_due = std::min(scheduler.next_due, first.due);
    return false;
  }
  if (!first.step(first.accesses)) return false;
  look_for_races(stream, place, first);
  stream.queue.pop_front();
  scheduler.done.set(stream.number, place);
  return true;
}

// Gives each stream one turn, and says whether any operation has ended.
bool run_ready() {
  scheduler.next_due = Time::max();
  bool moved = false, is_idle = true;
  for (Stream* stream : scheduler.streams) {
    if (!stream->queue.empty()) moved |= run_first(*stream);
    is_idle &= stream->queue.empty();
  }
  if (moved && (!is_idle || scheduler.sleeping_hosts > 0)) ring();
  return moved;
}

// The thread that runs what no host waits for.
void run_streams() {
  sigset_t all;
  sigfillset(&all);
  pthread_sigmask(SIG_BLOCK, &all, nullptr);
  pthread_setname_np(pthread_self(), "mockgpu");
  for (;;) {
    Lock lock(machine().mutex);
    const uint32_t seen = rings();
    const bool moved = run_ready();
    const Time wakes = scheduler.runner_wakes = moved ? Time::min() : scheduler.next_due;
    lock.unlock();
    moved ? std::this_thread::yield() : sleep_until_rung(seen, wakes);
  }
}

}  // namespace

Stream& stream_on(int device, void* handle) {
  // 1 and 2 are cudaStreamLegacy and cudaStreamPerThread.
  if (address_of(handle) > 2) return *static_cast<Stream*>(handle);
  return scheduler.default_streams.try_emplace(device, device).first->second;
}

void enqueue(Stream& stream, const std::string& name, Start start) {
  static const std::chrono::microseconds delay(setting("MOCKGPU_DELAY_US", 2000));
  if (stream.number < 0) {
    if (scheduler.streams.empty()) std::thread(run_streams).detach();
    stream.number = scheduler.streams.size();
    scheduler.streams.push_back(&stream);
  }
  if (stream.capture) {
    stream.capture->graph->nodes.emplace_back(name, std::move(start));
  } else {
    const Time due = now() + (machine().ignored.empty() ? delay : kDelayWhileIgnoring);
    stream.clock.merge(scheduler.known);
    stream.queue.push_back({name, stream.clock, due, start(), {}});
    if (stream.queue.size() == 1 && due < scheduler.runner_wakes) {
      scheduler.runner_wakes = due;
      ring();
    }
  }
  stream.position().set(stream.number, stream.position().of(stream.number) + 1);
}

void enqueue_action(Stream& stream, const std::string& name, Action action) {
  enqueue(stream, name, [action = std::move(action)] {
    return [action](Accesses& accesses) {
      action(accesses);
      return true;
    };
  });
}

void enqueue_sleep(Stream& stream, std::chrono::nanoseconds length) {
  enqueue(stream, "sleep", [length] {
    return [length, end = std::optional<Time>()](Accesses&) mutable {
      if (!end) end = now() + length;
      if (now() >= *end) return true;
      scheduler.next_due = std::min(scheduler.next_due, *end);
      return false;
    };
  });
}

void enqueue_hold(Stream& stream) {
  enqueue(stream, "hold", [] {
    return [before = scheduler.releases](Accesses&) { return scheduler.releases != before; };
  });
  scheduler.holds.emplace_back(stream.number, stream.clock.of(stream.number));
}

bool is_behind_a_hold(const Clock& clock) {
  return std::ranges::any_of(scheduler.holds,
                             [&](const auto& hold) { return clock.of(hold.first) >= hold.second; });
}

void wait_until(Lock& lock, const std::function<bool()>& condition) {
  for (;;) {
    const uint32_t seen = rings();
    if (condition()) return;
    if (run_ready()) continue;
    const Time wakes = scheduler.next_due;
    ++scheduler.sleeping_hosts;
    lock.unlock();
    sleep_until_rung(seen, wakes);
    lock.lock();
    --scheduler.sleeping_hosts;
  }
}

void await(Lock& lock, Clock clock) {
  scheduler.wanted.merge(clock);
  wait_until(lock, [&] { return scheduler.done.covers(clock); });
}

void synchronize(Lock& lock, Clock clock) {
  count("host waits");
  await(lock, clock);
  scheduler.known.merge(clock);
}

void synchronize_device(Lock& lock, int device) {
  Clock all;
  for (const Stream* stream : scheduler.streams) {
    if (stream->device == device) all.merge(stream->clock);
  }
  synchronize(lock, all);
}

bool query(const Clock& clock, int& polls) {
  if (scheduler.done.covers(clock)) {
    scheduler.known.merge(clock);
    polls = 0;
    return true;
  }
  if (++polls == 1) return false;
  if (!scheduler.wanted.covers(clock)) {
    scheduler.wanted.merge(clock);
    ring();
  } else {
    run_ready();  // A thread that spins may have the core that the runner needs.
  }
  return false;
}

void settle() {
  for (const Stream* stream : scheduler.streams) scheduler.wanted.merge(stream->clock);
  while (run_ready()) continue;
  if (scheduler.next_due < scheduler.runner_wakes) ring();
}

extern "C" {

void mockgpu_hold(int device, void* stream) {
  const Lock lock(machine().mutex);
  enqueue_hold(stream_on(device, stream));
}

void mockgpu_release_holds() {
  const Lock lock(machine().mutex);
  scheduler.holds.clear();
  ++scheduler.releases;
  ring();
}

void mockgpu_settle() {
  const Lock lock(machine().mutex);
  settle();
}

}  // extern "C"
}  // namespace mockgpu
