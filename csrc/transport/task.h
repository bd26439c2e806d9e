#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdint>
#include <stdexcept>
#include <string>
#include <string_view>

namespace densecoll {

using Clock = std::chrono::steady_clock;
using Timeout = std::chrono::milliseconds;

// The least time that a rank which has finished gives the others to finish too. One of them may be
// writing results, long after the last collective.
inline constexpr Timeout kLeavingTimeout = std::chrono::minutes(30);

inline std::string in_words(Timeout timeout) {
  const int64_t ms = timeout.count();
  return ms % 1000 == 0 ? std::to_string(ms / 1000) + " s" : std::to_string(ms) + " ms";
}

// How every error about a collective begins.
inline std::string error_prefix(std::string_view operation, uint64_t sequence,
                                std::string_view group) {
  return "densecoll: " + std::string(operation) + " #" + std::to_string(sequence) + " in group \"" +
         std::string(group) + "\": ";
}

inline constexpr char kAborted[] = "the group was aborted.";

inline std::string out_of_use(std::string_view error) {
  return "the group is out of use since an earlier error: " + std::string(error);
}

// The ranks' calls differ, or were refused. All ranks get it, and the group stays in step.
struct Mismatch : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// What a wait is for, and when to give it up.
struct Task {
  std::string_view operation;
  uint64_t sequence;
  std::string_view group;
  Timeout timeout;  // For each wait, so a slow transfer that moves is not cut off.
  const std::atomic<bool>* cancelled;  // Publishes nothing but itself.
  void (*meanwhile)() = nullptr;       // What a long wait does, where no other thread may.

  std::string prefix() const { return error_prefix(operation, sequence, group); }

  // Throws if `rank`, which has waited this long for `peer`, must stop.
  void check(Clock::duration waited, int rank, int peer) const {
    if (meanwhile) meanwhile();
    if (*cancelled) throw std::runtime_error(kAborted);
    if (std::chrono::floor<Timeout>(waited) < timeout) return;
    throw std::runtime_error("reached the timeout of " + in_words(timeout) + " on rank " +
                             std::to_string(rank) + ", waiting to hear from rank " +
                             std::to_string(peer) + ". Every rank must make the same calls.");
  }
};

// now + timeout, without overflow for a timeout that means "never".
inline Clock::time_point deadline_after(Timeout timeout) {
  constexpr Timeout kLongest = std::chrono::hours(24 * 365 * 100);
  return Clock::now() + std::min(timeout, kLongest);
}

// How a wait ends when a peer will never come.
inline std::string has_left(int rank) {
  return "rank " + std::to_string(rank) + " destroyed the group or exited.";
}
inline std::string was_killed(int rank) {
  return "rank " + std::to_string(rank) + " was killed, or exited with an error.";
}
inline std::string gave_up(std::string_view reason) {
  return "another rank gave this group up: " + std::string(reason);
}

}  // namespace densecoll
