#pragma once

#include "base/traffic.h"
#include "engine/facts.h"
#include "kernels/kernels.h"

namespace densecoll {

class HostConnection;
// Runs a call with the kernels and streams that its device needs. The group's connection is null
// for a group on NCCL that has no agreement.
using Executor = std::function<void(const Call&, const OperationContext&, HostConnection*)>;

// What a route gives one collective to run with.
struct Resources {
  Connection& headers;  // Carries the agreement.
  Connection& data;     // Carries the tensors.
  const Kernels& kernels;
  Rules rules;
  Traffic& traffic;
};

// Agrees on a call, selects its algorithm and runs that. Throws Mismatch if the ranks are still in
// step, and anything else if they may not be.
void execute(const Call& call, const OperationContext& context, const Resources& resources);

// An executor for tensors that the group's connection can take as they are: those on the CPU.
Executor executor_with(const Kernels& kernels, Rules rules, std::shared_ptr<Traffic> traffic);

}  // namespace densecoll
