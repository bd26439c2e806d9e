#pragma once

#include <string>
#include <vector>

#include "engine/agreement/header.h"

namespace densecoll {

// What the error of a mismatch needs to know of this rank's call.
struct CallRecord {
  CallRecord(const Call& call, const Header& header);

  Header header;
  // The counts of uneven blocks. In a pairwise call, those of the outgoing blocks follow.
  std::vector<int64_t> counts;
  std::shared_ptr<const DeclaredShape> declared;
};

// Says which ranks passed what, once headers_match() has failed or all ranks have refused the call.
// It is collective, since the ranks fetch counts and shapes from each other.
std::string explain_mismatch(const CallRecord& mine, Connection& connection);

}  // namespace densecoll
