#pragma once

#include "engine/agreement/header.h"
#include "engine/execute.h"

namespace densecoll {

struct Agreement {
  Facts facts;
  std::optional<Call> ordered;  // The call with its views in wire order, unless that is logical.
  // The headers are still in flight, and this is the result if all are the same. Until
  // confirm_guess() has said so, the call may only pack into the workspace.
  bool is_guess = false;
};

// The agreement, which starts every collective. Exchanges headers if the rules or the call need it,
// and throws Mismatch if they differ. After a wrong guess it is called again, with `has_headers`.
Agreement agree(const Call& call, const OperationContext& context, const Resources& with,
                bool has_headers = false);

// Waits for the headers, and returns whether the guess was right.
bool confirm_guess(Connection& connection);

}  // namespace densecoll
