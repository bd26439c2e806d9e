#include "engine/execute.h"

#include "engine/collective.h"

namespace densecoll {

void execute(Call& call, const Task& task, Transport& transport, const Kernels& kernels,
             Rules rules) {
  const Agreement agreed = agree(call, task, transport, kernels, rules);
  if (agreed.longest == 0) return;
  const Collective collective(call, agreed, transport, kernels);
  switch (call.operation) {
    case Operation::kAllGather:
      return all_gather(collective);
    case Operation::kReduceScatter:
      return reduce_scatter(collective);
    case Operation::kAllReduce:
      return all_reduce(collective);
    case Operation::kBroadcast:
      return broadcast(collective);
    case Operation::kBarrier:
      return;  // The agreement is all there is to it.
  }
}

}  // namespace densecoll
