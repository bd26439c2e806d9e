#pragma once

#include <functional>
#include <string>
#include <vector>

#include "engine/agreement/header.h"

namespace densecoll {

// What each rank passed to one collective. The functions give what a header has no room for, and
// return nothing if that is not known.
struct PeerCalls {
  std::vector<Header> headers;
  std::function<std::vector<int64_t>(int rank)> counts_of;
  std::function<std::vector<std::string>()> shapes_in_words;
};

// The first sender whose count is not what a receiver expects. The counts are equal if none is.
struct UnevenPair {
  int64_t sender = 0, sent = 0, expected = 0;
};

// These build the error that says which ranks passed what. In order, they are for headers that
// differ, for declared shapes that differ, and for the counts of a pairwise call, with an entry for
// each receiver.
std::string explain_mismatch(const PeerCalls& calls);
std::string explain_shapes(const PeerCalls& calls);
std::string explain_uneven_pairs(const std::vector<UnevenPair>& pairs, const Header& header);
// What follows each of those if some rank has used the group from two threads, or else nothing.
std::string explain_threads(const PeerCalls& calls);

// The whole errors after a failed agreement. These are collective, since the ranks fetch counts and
// shapes from each other.
std::string explain_mismatch(const Call& call, Connection& connection);
std::string explain_shapes(const Call& call, Connection& connection);
std::string explain_uneven_pair(const Call& call, Connection& connection);

}  // namespace densecoll
