#pragma once

// The types of errors, and the phrases that they are made of.

#include <chrono>
#include <cstdint>
#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

namespace densecoll {

// The error message of a call that failed, or nothing.
using Failure = std::optional<std::string>;

// The ranks made different calls, or one passed bad arguments. All ranks get this error, and the
// group stays usable.
struct Mismatch : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// For a size, an offset or a kind that no correct peer sends.
[[noreturn]] void throw_corrupt(int peer);

// The longest reason, in characters, that a failure notice carries to the peers.
inline constexpr int kLongestReason = 1000;

std::string in_words(std::chrono::milliseconds time);
// Formats "rank 1" or "ranks 0, 2-3". The ranks must be sorted.
std::string in_words(const std::vector<int>& ranks);
// Formats "[2, 3]".
std::string bracketed(const std::vector<int64_t>& numbers);

// How every error about a collective begins.
std::string error_prefix(std::string_view operation, uint64_t sequence, std::string_view group);

std::string was_aborted(int rank);
std::string out_of_use(std::string_view error);
std::string was_interrupted(int rank);
std::string wait_expired(std::chrono::milliseconds timeout, int rank);  // With no full stop.

// Whether an error, this rank's or a peer's, came from a timeout.
bool is_timeout(std::string_view error);

// The errors of a wait for a peer that will never come.
std::string has_left(int rank);
std::string was_killed(int rank);
std::string gave_up(std::string_view reason);

std::string lacks_descriptors(int rank);
// Whether an error, this rank's or a peer's, quotes lacks_descriptors().
bool is_lack_of_descriptors(std::string_view error);

// The `blame` arguments of OperationContext::time_out().
std::string never_arrived(const std::vector<int>& ranks);
std::string stopped_midway(const std::vector<int>& ranks);

}  // namespace densecoll
