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

}  // namespace densecoll
