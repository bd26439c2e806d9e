#include "engine/execute.h"

#include "engine/agreement/agreement.h"
#include "engine/algorithms/collective.h"
#include "transport/host_connection.h"

namespace densecoll {
namespace {

void run_agreed(const Call& call, const Agreement& agreed, const OperationContext& context,
                const Resources& with, Trace* trace, std::function<void()> before_step = {}) {
  const auto& [facts, ordered, is_guess] = agreed;
  // With no elements, as in a barrier, the agreement is all there is to it.
  if (facts.longest == 0) return;
  Subgroup all(with.data, with.traffic);
  all.before_step = std::move(before_step);
  if (trace && ordered) trace->note_order(call, *ordered);
  run({ordered ? *ordered : call, facts, select(facts, with.data.capabilities()), all, with.kernels,
       context, trace});
}

// An algorithm writes to no staged block before its first step, and there it awaits the headers.
void run_on_guess(const Call& call, const Agreement& guess, const OperationContext& context,
                  const Resources& with, Trace* trace) {
  struct WrongGuess {};
  bool has_headers = false;
  try {
    return run_agreed(call, guess, context, with, trace, [&] {
      if (!std::exchange(has_headers, true) && !confirm_guess(with.headers)) throw WrongGuess();
    });
  } catch (const WrongGuess&) {
  }
  for (Connection* connection : {&with.data, with.data.local()}) {
    for (Channel lane = 0; connection && lane < 2; ++lane) connection->release(lane);
  }
  if (trace) trace->note_wrong_guess();
  run_agreed(call, agree(call, context, with, has_headers), context, with, trace);
}

void perform(const Call& call, const OperationContext& context, const Resources& with,
             Trace* trace) {
  const Agreement agreed = agree(call, context, with);
  if (agreed.is_guess) return run_on_guess(call, agreed, context, with, trace);
  if (!is_composite(call.operation)) return run_agreed(call, agreed, context, with, trace);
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
