#pragma once

// The types of errors, and the phrases that they are made of.

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

namespace densecoll {

// What went wrong. Code tells faults apart by their kind, which stays as a fault is quoted, thrown
// or sent to the peers.
struct Fault {
  enum Kind : uint8_t {
    kOther,
    kTimeout,
    kLeft,           // A peer has said that it takes no further part.
    kDisconnected,   // A peer has closed its connection, as it also does when it dies.
    kNoDescriptors,  // A rank cannot open a socket.
    kMismatch,       // An agreement threw Mismatch.
    kCallsDiffer,    // The CallChecker found that the ranks made different calls on NCCL.
    kWithdrawn,      // The call was turned down before it took a number, and no peer knows of it.
  };

  Fault(std::string words, Kind kind = kOther) : words(std::move(words)), kind(kind) {}

  // The fault as it was first worded, without what was put in front of it since.
  Fault cause() const { return {words.substr(std::min<size_t>(cause_at, words.size())), kind}; }

  std::string words;
  Kind kind;
  bool is_relayed = false;  // The words begin as those of gave_up() do.
  uint32_t cause_at = 0;
};
// Puts words in front of a fault.
Fault operator+(const std::string& opening, const Fault& fault);

struct ThrownFault : std::runtime_error {
  explicit ThrownFault(const Fault& fault) : std::runtime_error(fault.words), fault(fault) {}
  Fault fault;
};

[[noreturn]] void throw_fault(const Fault& fault);
// Any exception but a ThrownFault gives a fault of kind kOther.
Fault fault_of(const std::exception& error);

// The fault of a call that failed, or nothing.
using Failure = std::optional<Fault>;

// The ranks made different calls, or one passed bad arguments. All ranks get this error, and the
// group stays usable.
struct Mismatch : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// For a size, an offset or a kind that no correct peer sends.
Fault corruption(int peer);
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
Fault out_of_use(const Fault& earlier);
std::string was_interrupted(int rank);
std::string wait_expired(std::chrono::milliseconds timeout, int rank);  // With no full stop.

// The errors of a wait for a peer that will never come.
Fault has_left(int rank, Fault::Kind kind = Fault::kLeft);
std::string was_killed(int rank);
Fault gave_up(const Fault& reason);

Fault lacks_descriptors(int rank);

// The `blame` arguments of OperationContext::time_out().
std::string never_arrived(const std::vector<int>& ranks);
std::string stopped_midway(const std::vector<int>& ranks);

}  // namespace densecoll
