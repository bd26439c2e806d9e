#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdint>
#include <string>
#include <string_view>

namespace densecoll {

using Clock = std::chrono::steady_clock;
using Timeout = std::chrono::milliseconds;

// The least time that a rank which has finished gives the others to finish too. One of them may be
// writing results, long after the last collective.
inline constexpr Timeout kLeavingTimeout = std::chrono::minutes(30);

// How every error about a collective begins.
inline std::string error_prefix(std::string_view operation, uint64_t sequence,
                                std::string_view group) {
  return "densecoll: " + std::string(operation) + " #" + std::to_string(sequence) + " in group \"" +
         std::string(group) + "\": ";
}

// What a wait is for, and when to give it up.
struct Task {
  std::string_view operation;
  uint64_t sequence;
  std::string_view group;
  Timeout timeout;  // For each wait, so a slow transfer that moves is not cut off.
  const std::atomic<bool>* cancelled;  // Publishes nothing but itself.

  std::string prefix() const { return error_prefix(operation, sequence, group); }
};

// now + timeout, without overflow for a timeout that means "never".
inline Clock::time_point deadline_after(Timeout timeout) {
  constexpr Timeout kLongest = std::chrono::hours(24 * 365 * 100);
  return Clock::now() + std::min(timeout, kLongest);
}

inline std::string in_words(Timeout timeout) {
  const int64_t ms = timeout.count();
  return ms % 1000 == 0 ? std::to_string(ms / 1000) + " s" : std::to_string(ms) + " ms";
}

}  // namespace densecoll
