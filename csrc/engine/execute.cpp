#include "engine/execute.h"

#include "engine/collective.h"

namespace densecoll {
namespace {

void perform(Call& call, const Task& task, Transport& transport, const Kernels& kernels,
             Rules rules, Trace* trace) {
  const Agreement agreed = agree(call, task, transport, kernels, rules);
  if (is_composite(call.operation)) {
    return call.manifest.make_calls(
        [&](Call& part) { perform(part, task, transport, kernels, rules, trace); }, kernels);
  }
  if (is_pairwise(call.operation)) transport.meet();
  if (agreed.longest == 0) return;  // So for a barrier, the agreement is all there is to it.
  const Collective collective(call, agreed, task, transport, kernels, trace);
  if (agreed.carried) collective.note("carried");
  switch (call.operation) {
    case Operation::kAllGather:
      return all_gather(collective);
    case Operation::kReduceScatter:
      return reduce_scatter(collective);
    case Operation::kAllReduce:
      return all_reduce(collective);
    case Operation::kBroadcast:
      return broadcast(collective);
    case Operation::kReduce:
      return reduce(collective);
    default:
      return all_to_all(collective);
  }
}

}  // namespace

void execute(Call& call, const Task& task, Transport& transport, const Kernels& kernels,
             Rules rules) {
  if (!rules.logged) return perform(call, task, transport, kernels, rules, nullptr);
  Trace trace(call, task, transport);
  try {
    perform(call, task, transport, kernels, rules, &trace);
  } catch (const std::exception& error) {
    trace.print(error.what());
    throw;
  }
  trace.print(nullptr);
}

}  // namespace densecoll
