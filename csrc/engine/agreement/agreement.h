#pragma once

#include "engine/agreement/header.h"
#include "engine/execute.h"

namespace densecoll {

struct Agreement {
  Facts facts;
  std::optional<Call> ordered;  // The call with its views in wire order, unless that is logical.
};

// The agreement, which starts every collective. Exchanges headers if the rules or the call need it,
// and throws Mismatch if they differ.
Agreement agree(const Call& call, const OperationContext& context, const Resources& with);

// Where a rank's input is, if it came inline.
inline const std::byte* inline_from(const Connection& connection, int rank) {
  return connection.header_from(rank) + kHeaderBytes;
}
// Where the sender's block for this rank is, if the blocks of a pairwise call came inline.
const std::byte* inline_for_us(const Call& call, const Connection& connection, int sender);

}  // namespace densecoll
