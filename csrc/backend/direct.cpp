// The backend's entry points for the collectives of the Python package.

#include "backend/backend.h"
#include "backend/python_exit.h"
#include "backend/work/work.h"

namespace densecoll {
namespace {

c10d::OpType op_type_of(Operation operation) {
  switch (operation) {
    case Operation::kAllGather:
      return c10d::OpType::ALLGATHER;
    case Operation::kReduceScatter:
      return c10d::OpType::REDUCE_SCATTER;
    case Operation::kAllReduce:
      return c10d::OpType::ALLREDUCE;
    default:
      return c10d::OpType::ALLTOALL_BASE;
  }
}

}  // namespace

Backend::Handle Backend::run_along(const Along& along, const at::Tensor& output,
                                   const at::Tensor& input, bool async) {
  Manner manner(async);
  manner.output_splits = along.concat.sizes;
  manner.input_splits = along.split.sizes;
  return launch(along.operation, op_type_of(along.operation), manner, output, input,
                [&](Call& call) { along.describe(call, output, input, rank_, size_); });
}

std::unique_ptr<DirectPlan> Backend::plan_for(const DirectCall& direct) const {
  DirectPlan::Key key = DirectPlan::key_of(direct, serial_);
  if (std::unique_ptr<DirectPlan> plan = DirectPlan::take(key)) return plan;
  const std::optional<Along> along = direct.checked(size_);
  if (!along) return nullptr;
  Call call = new_call(direct.operation, c10::kCPU);
  try {
    along->describe(call, direct.output, direct.input, rank_, size_);
  } catch (const Refusal&) {
    return nullptr;
  } catch (const c10::Error&) {
    return nullptr;
  }
  return std::make_unique<DirectPlan>(std::move(key), std::move(call), direct);
}

bool Backend::run_directly(const DirectCall& direct) {
  if (!direct.output.is_cpu() || !direct.input.is_cpu()) {
    const std::optional<Along> along = direct.checked(size_);
    if (along) run_along(*along, direct.output, direct.input, /*async=*/false);
    return along.has_value();
  }
  note_calling_thread();
  std::unique_ptr<DirectPlan> plan = plan_for(direct);
  if (!plan) return false;
  const Call& call = plan->bound_to(direct, timeout_);
  const Request request{op_type_of(call.operation), false, direct.output, direct.input,
                        observe(call, *cpu_, direct.output, direct.input)};
  if (Failure failure; cpu_->setup().group->try_run(call, cpu_->blocking_executor(), failure)) {
    request.end(failure);
    if (failure) raise(*failure);
    DirectPlan::keep(std::move(plan));
    return true;
  }
  // Asynchronous calls are ahead of this one, so it takes its place in the queue.
  cpu_->launch(Call(call), request);
  return true;
}

}  // namespace densecoll
