#include "engine/execute.h"

#include "engine/agreement/agreement.h"
#include "engine/algorithms/collective.h"
#include "transport/host_connection.h"

namespace densecoll {
namespace {

void perform(const Call& call, const OperationContext& context, const Resources& with,
             Trace* trace) {
  const auto [facts, ordered] = agree(call, context, with);
  const Capabilities& capabilities = with.data.capabilities();
  Subgroup all(with.data, with.traffic);
  if (!is_composite(call.operation)) {
    // With no elements, as in a barrier, the agreement is all there is to it.
    if (facts.longest == 0) return;
    if (trace && ordered) trace->note_order(call, *ordered);
    return run({ordered ? *ordered : call, facts, select(facts, capabilities), all, with.kernels,
                context, trace});
  }
  const auto run_parts = [&](std::span<const Call> parts) {
    for (Call part : parts) {
      part.unexportable = call.unexportable;
      part.factor = call.factor;
      perform(part, context, with, trace);
    }
  };
  call.manifest.make_calls(run_parts, with.kernels);
}

}  // namespace

void execute(const Call& call, const OperationContext& context, const Resources& resources) {
  if (!resources.rules.logged_as) return perform(call, context, resources, nullptr);
  Trace trace(call, context, resources.data.capabilities(), resources.traffic);
  try {
    perform(call, context, resources, &trace);
  } catch (const std::exception& error) {
    trace.print(*resources.rules.logged_as, error.what());
    throw;
  }
  trace.print(*resources.rules.logged_as, nullptr);
}

Executor executor_with(const Kernels& kernels, Rules rules, std::shared_ptr<Traffic> traffic) {
  return [&kernels, rules, traffic](const Call& call, const OperationContext& context,
                                    HostConnection* host) {
    execute(call, context, {*host, *host, kernels, rules, *traffic});
  };
}

}  // namespace densecoll
