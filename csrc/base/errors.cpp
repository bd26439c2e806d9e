#include "base/errors.h"

namespace densecoll {

Fault operator+(const std::string& opening, const Fault& fault) {
  Fault longer(opening + fault.words, fault.kind);
  longer.cause_at = opening.size() + fault.cause_at;
  return longer;
}

void throw_fault(const Fault& fault) {
  throw ThrownFault(fault);
}

Fault fault_of(const std::exception& error) {
  const auto* const thrown = dynamic_cast<const ThrownFault*>(&error);
  return thrown ? thrown->fault : Fault(error.what());
}

Fault corruption(int peer) {
  return "rank " + std::to_string(peer) + " sent a header that is corrupt.";
}

void throw_corrupt(int peer) {
  throw_fault(corruption(peer));
}

std::string in_words(std::chrono::milliseconds time) {
  const int64_t ms = time.count();
  return ms % 1000 == 0 ? std::to_string(ms / 1000) + " s" : std::to_string(ms) + " ms";
}

std::string in_words(const std::vector<int>& ranks) {
  constexpr int kMostRuns = 32;
  std::string words = ranks.size() == 1 ? "rank " : "ranks ";
  int runs = 0;
  for (size_t first = 0, last = 0; first < ranks.size(); first = ++last) {
    if (++runs > kMostRuns) return words + " and " + std::to_string(ranks.size() - first) + " more";
    while (last + 1 < ranks.size() && ranks[last + 1] == ranks[last] + 1) ++last;
    words += (first > 0 ? ", " : "") + std::to_string(ranks[first]);
    if (last > first) words += "-" + std::to_string(ranks[last]);
  }
  return words;
}

std::string bracketed(const std::vector<int64_t>& numbers) {
  std::string list;
  for (int64_t number : numbers) list += (list.empty() ? "" : ", ") + std::to_string(number);
  return "[" + list + "]";
}

std::string error_prefix(std::string_view operation, uint64_t sequence, std::string_view group) {
  return "densecoll: " + std::string(operation) + " #" + std::to_string(sequence) + " in group \"" +
         std::string(group) + "\": ";
}

Fault out_of_use(const Fault& earlier) {
  return "the group is out of use since an earlier error: " + earlier;
}

std::string was_aborted(int rank) {
  return "the group was aborted on rank " + std::to_string(rank) + ".";
}

std::string was_interrupted(int rank) {
  return "rank " + std::to_string(rank) + " was interrupted by Ctrl-C.";
}

std::string wait_expired(std::chrono::milliseconds timeout, int rank) {
  return "wait() reached its timeout of " + in_words(timeout) + " on rank " + std::to_string(rank);
}

Fault has_left(int rank, Fault::Kind kind) {
  return {"rank " + std::to_string(rank) + " destroyed the group or exited.", kind};
}

std::string was_killed(int rank) {
  return "rank " + std::to_string(rank) + " was killed, or exited with an error.";
}

Fault lacks_descriptors(int rank) {
  return {
      "rank " + std::to_string(rank) + " has too many open files to connect. Raise `ulimit -n`.",
      Fault::kNoDescriptors};
}

Fault gave_up(const Fault& reason) {
  Fault relayed = reason.is_relayed ? reason : "another rank gave this group up: " + reason;
  relayed.is_relayed = true;
  return relayed;
}

std::string never_arrived(const std::vector<int>& ranks) {
  if (ranks.empty()) return "the last rank arrived just too late.";
  return in_words(ranks) + " never arrived. Every rank must make the same calls.";
}

std::string stopped_midway(const std::vector<int>& ranks) {
  if (ranks.empty()) return "the transfer was still under way.";
  return in_words(ranks) + " arrived, and then stopped answering.";
}

}  // namespace densecoll
