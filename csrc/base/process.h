#pragma once

#include <atomic>
#include <memory>

namespace densecoll {

// How many forks have led to this process since densecoll was loaded.
unsigned fork_count();

// The process's one T, made at its first use. It is never destroyed, since threads use it while the
// process exits. A forked child gets a new one, since it has none of its parent's threads, and may
// have inherited a locked mutex. Any thread may call this. Two threads may each construct a T, of
// which one is dropped, so the constructor must start nothing.
template <class T>
T& process_state() {
  struct Made {
    unsigned forks = fork_count();
    T state;
  };
  static std::atomic<Made*> current{nullptr};  // Publishes the object.
  Made* made = current.load();
  if (made && made->forks == fork_count()) return made->state;
  auto fresh = std::make_unique<Made>();
  return current.compare_exchange_strong(made, fresh.get()) ? fresh.release()->state : made->state;
}

}  // namespace densecoll
