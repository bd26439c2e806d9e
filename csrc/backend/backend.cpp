#include "backend/backend.h"

#include "backend/tensors.h"
#include "backend/work.h"

namespace densecoll {
namespace {

using c10d::OpType;

at::TensorList first_list(const std::vector<Backend::Tensors>& lists) {
  return lists.empty() ? at::TensorList() : lists.front();
}

}  // namespace

Backend::Backend(int size, std::shared_ptr<Route> cpu, std::shared_ptr<Group> second,
                 Connect connect, Timeout timeout)
    : c10d::Backend(cpu->setup().rank, size),
      cpu_(std::move(cpu)),
      second_(std::move(second)),
      connect_(std::move(connect)),
      timeout_(timeout) {}

// NCCL is left to its own destructor, which knows what can still be done at exit.
Backend::~Backend() {
  cpu_->close();
  if (second_) second_->close();
}

void Backend::shutdown() {
  ended_ = true;
  cpu_->close();
  if (second_) second_->close();
  if (Route* const gpu = gpu_) gpu->close();
}

void Backend::abort() {
  ended_ = true;
  cpu_->abort();
  if (second_) second_->abort();
  if (Route* const gpu = gpu_) gpu->abort();
}

void Backend::setTimeout(Timeout timeout) {
  timeout_ = timeout;
  if (Route* const gpu = gpu_) gpu->set_timeout(timeout);
}

uint64_t Backend::getSequenceNumberForGroup() {
  const std::shared_ptr<Group>& first = cpu_->setup().group;
  const Route* const gpu = gpu_;
  const bool counts_apart = gpu && gpu->setup().group != first;
  return first->sequence() + (counts_apart ? gpu->setup().group->sequence() : 0);
}

// The CPU's route words the error for a device that has no route, or a group that has ended.
Route& Backend::route_for(c10::Device device) {
  if (device.is_cpu() || !(device.is_cuda() || find_accelerator(device.type()))) return *cpu_;
  if (Route* const gpu = gpu_) return *gpu;
  if (ended_ || cpu_->setup().group->inherited()) return *cpu_;
  const std::lock_guard lock(connecting_);
  if (!gpu_owner_) {
    gpu_owner_ = connect_(device, *this);
    gpu_owner_->set_timeout(timeout_);
    gpu_ = gpu_owner_.get();
  }
  return *gpu_owner_;
}

template <class CallOptions, class Describe>
Backend::Handle Backend::launch(Operation operation, OpType type, const CallOptions& options,
                                at::TensorList outputs, at::TensorList inputs, Describe describe) {
  const at::TensorList some = outputs.empty() ? inputs : outputs;
  const c10::Device device = some.empty() ? c10::kCPU : some.front().device();
  Route& route = route_for(device);
  Call call;
  call.operation = operation;
  call.on_gpu = !device.is_cpu();
  call.group = pg_desc_.empty() || pg_desc_ == "undefined" ? pg_uid_ : pg_desc_;
  call.timeout = options.timeout > kNoTimeout ? options.timeout : timeout_.load();
  try {
    describe(call);
    if (call.on_gpu && device != route.setup().device) {
      throw Refusal("passed a tensor on " + device.str() +
                    (&route == cpu_.get() ? " to a group that has ended, or is its parent's."
                                          : ", but has used " + route.setup().device.str() +
                                                " in this group. Each rank has one device."));
    }
    const Route* const gpu = gpu_;
    const bool covers_gpu =
        gpu && operation == Operation::kBarrier && !cpu_->setup().group->inherited();
    return route.launch(call, {type, options.asyncOp, outputs, inputs,
                               covers_gpu ? gpu->gpu()->barrier() : nullptr});
  } catch (const Refusal& refusal) {
    call.refused = true;
    const std::string group_name = call.group;
    const uint64_t sequence = route.refuse(std::move(call));
    raise(error_prefix(name(operation), sequence, group_name) + "rank " + std::to_string(rank_) +
          " " + refusal.what());
  }
}

Backend::Handle Backend::allgather(std::vector<Tensors>& outputs, Tensors& inputs,
                                   const c10d::AllgatherOptions& options) {
  return launch(Operation::kAllGather, OpType::ALLGATHER, options, first_list(outputs), inputs,
                [&](Call& call) {
                  const at::Tensor& input = only(inputs);
                  call.dtype = dtype_of(input);
                  set_list(call, view_of(input), views_of(only(outputs), input), rank_, size_);
                });
}

Backend::Handle Backend::_allgather_base(at::Tensor& output, at::Tensor& input,
                                         const c10d::AllgatherOptions& options) {
  return launch(Operation::kAllGather, OpType::_ALLGATHER_BASE, options, output, input,
                [&](Call& call) {
                  call.dtype = dtype_of(input);
                  set_flat(call, view_of(input), view_of(output, input), rank_, size_);
                });
}

Backend::Handle Backend::reduce_scatter(Tensors& outputs, std::vector<Tensors>& inputs,
                                        const c10d::ReduceScatterOptions& options) {
  return launch(Operation::kReduceScatter, OpType::REDUCE_SCATTER, options, outputs,
                first_list(inputs), [&](Call& call) {
                  const at::Tensor& output = only(outputs);
                  call.dtype = dtype_of(output);
                  set_list(call, view_of(output), views_of(only(inputs), output), rank_, size_);
                  set_reduction(call, options.reduceOp);
                });
}

Backend::Handle Backend::_reduce_scatter_base(at::Tensor& output, at::Tensor& input,
                                              const c10d::ReduceScatterOptions& options) {
  return launch(Operation::kReduceScatter, OpType::_REDUCE_SCATTER_BASE, options, output, input,
                [&](Call& call) {
                  call.dtype = dtype_of(output);
                  set_flat(call, view_of(output), view_of(input, output), rank_, size_);
                  set_reduction(call, options.reduceOp);
                });
}

Backend::Handle Backend::allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) {
  return launch(Operation::kAllReduce, OpType::ALLREDUCE, options, tensors, {}, [&](Call& call) {
    call.dtype = dtype_of(only(tensors));
    set_tensor(call, view_of(only(tensors)), /*written=*/true);
    set_reduction(call, options.reduceOp);
  });
}

Backend::Handle Backend::broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) {
  return launch(Operation::kBroadcast, OpType::BROADCAST, options, tensors, {}, [&](Call& call) {
    if (options.rootRank < 0 || options.rootRank >= size_) {
      throw Refusal("passed root " + std::to_string(options.rootRank) + ", but the group has " +
                    std::to_string(size_) + " ranks.");
    }
    call.root = static_cast<int>(options.rootRank);
    call.dtype = dtype_of(only(tensors));
    set_tensor(call, view_of(only(tensors)), /*written=*/rank_ != call.root);
  });
}

Backend::Handle Backend::barrier(const c10d::BarrierOptions& options) {
  return launch(Operation::kBarrier, OpType::BARRIER, options, {}, {}, [](Call&) {});
}

}  // namespace densecoll
