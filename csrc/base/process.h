#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <vector>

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

// The objects of one class that are alive, as process_state<Instances<T>>().
template <class T>
class Instances {
 public:
  void add(const std::shared_ptr<T>& made) {
    const std::lock_guard lock(mutex_);
    std::erase_if(all_, [](const auto& weak) { return weak.expired(); });
    all_.push_back(made);
  }

  std::vector<std::shared_ptr<T>> alive() {
    const std::lock_guard lock(mutex_);
    std::vector<std::shared_ptr<T>> found;
    for (const auto& weak : all_) {
      if (auto one = weak.lock()) found.push_back(std::move(one));
    }
    return found;
  }

 private:
  std::mutex mutex_;
  std::vector<std::weak_ptr<T>> all_;
};

}  // namespace densecoll
