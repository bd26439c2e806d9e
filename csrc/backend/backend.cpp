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

Backend::Backend(std::shared_ptr<Transport> transport, Choice choice, const Kernels& kernels,
                 bool exact, Timeout timeout)
    : c10d::Backend(transport->rank(), transport->size()),
      choice_(std::move(choice)),
      traffic_(transport->traffic()),
      group_(Group::create(std::move(transport), kernels, exact)),
      timeout_(timeout) {}

template <class CallOptions, class Describe>
Backend::Handle Backend::launch(Operation operation, OpType type, const CallOptions& options,
                                at::TensorList outputs, at::TensorList inputs, Describe describe) {
  Call call;
  call.operation = operation;
  call.group = pg_desc_.empty() || pg_desc_ == "undefined" ? pg_uid_ : pg_desc_;
  call.timeout = options.timeout > kNoTimeout ? options.timeout : timeout_.load();
  try {
    describe(call);
  } catch (const Refusal& refusal) {
    // The peers learn of it in the background. They raise too, and all ranks stay in step.
    call.refused = true;
    const std::string group_name = call.group;
    const uint64_t sequence = group_->submit(std::move(call), [](const Failure&) {});
    raise(error_prefix(name(operation), sequence, group_name) + "rank " + std::to_string(rank_) +
          " " + refusal.what());
  }
  if (Failure failure; !options.asyncOp && group_->try_run(call, failure)) {
    if (failure) raise(*failure);
    return Work::completed(rank_, type, outputs.vec());
  }
  auto work = Work::queued(rank_, type, outputs.vec(), inputs, group_, std::move(call));
  if (!options.asyncOp) work->wait();
  return work;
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
