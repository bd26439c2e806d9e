#include "backend/backend.h"
#include "backend/sparse.h"
#include "backend/tensors.h"
#include "backend/work/work.h"

namespace densecoll {
namespace {

using c10d::OpType;

at::TensorList first_list(const std::vector<Backend::Tensors>& lists) {
  return lists.empty() ? at::TensorList() : lists.front();
}

void check_no_list(const std::vector<Backend::Tensors>& lists) {
  if (!first_list(lists).empty()) throw Refusal("passed a list, but is not the root.");
}

void check_same_length(size_t outputs, size_t inputs) {
  if (outputs == inputs) return;
  throw Refusal(c10::str("passed ", outputs, " outputs for ", inputs, " inputs."));
}

}  // namespace

Backend::Handle Backend::allgather(std::vector<Tensors>& outputs, Tensors& inputs,
                                   const c10d::AllgatherOptions& options) {
  return launch(Operation::kAllGather, OpType::ALLGATHER, options, first_list(outputs), inputs,
                [&](Call& call) {
                  const at::Tensor& input = only(inputs);
                  call.dtype = dtype_of(input);
                  set_list(call, view_of(input), views_of(only(outputs), input), rank_, size_);
                  call.scattered = are_scattered(outputs.front());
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
                  call.scattered = are_scattered(inputs.front());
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
  if (tensors.size() == 1 && tensors[0].is_sparse()) return allreduce_sparse(tensors, options);
  return launch(Operation::kAllReduce, OpType::ALLREDUCE, options, tensors, {}, [&](Call& call) {
    call.dtype = dtype_of(only(tensors));
    set_tensor(call, view_of(only(tensors)), /*written=*/true);
    set_reduction(call, options.reduceOp);
  });
}

// The host must learn how many entries there are, so a GPU's tensor goes by way of the CPU.
Backend::Handle Backend::allreduce_sparse(Tensors& tensors, const c10d::AllreduceOptions& options) {
  if (tensors.size() != 1 || !tensors[0].is_sparse()) return allreduce(tensors, options);
  const at::NoGradGuard no_grad;
  const at::Tensor on_cpu = tensors[0].cpu();
  Manner manner(options);
  manner.async = manner.async && tensors[0].is_cpu();
  Handle work = launch(Operation::kSparseAllReduce, OpType::_ALLREDUCE_SPARSE, manner, on_cpu, {},
                       [&](Call& call) {
                         call.dtype = dtype_of(on_cpu);
                         set_reduction(call, options.reduceOp);
                         set_sparse(call, on_cpu, rank_, size_);
                       });
  if (tensors[0].is_cpu()) return work;
  tensors[0].copy_(on_cpu.to(tensors[0].device()));
  // The call has blocked already. Once the copy is over too, no stream has anything to wait for.
  const c10::Device device = tensors[0].device();
  c10::impl::getDeviceGuardImpl(device.type())->getStream(device).synchronize();
  const Route* const gpu = gpu_;
  const bool has_route = gpu && gpu->setup().device == device;
  return Work::completed(rank_, {OpType::_ALLREDUCE_SPARSE, false, tensors, {}, nullptr},
                         has_route ? gpu->gpu() : std::nullopt);
}

Backend::Handle Backend::broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) {
  return launch(Operation::kBroadcast, OpType::BROADCAST, options, tensors, {}, [&](Call& call) {
    set_root(call, options.rootRank, size_);
    call.dtype = dtype_of(only(tensors));
    set_tensor(call, view_of(only(tensors)), /*written=*/rank_ != call.root);
  });
}

Backend::Handle Backend::reduce(Tensors& tensors, const c10d::ReduceOptions& options) {
  return launch(Operation::kReduce, OpType::REDUCE, options, tensors, {}, [&](Call& call) {
    set_root(call, options.rootRank, size_);
    call.dtype = dtype_of(only(tensors));
    set_tensor(call, view_of(only(tensors)), /*written=*/rank_ == call.root);
    set_reduction(call, options.reduceOp);
  });
}

Backend::Handle Backend::gather(std::vector<Tensors>& outputs, Tensors& inputs,
                                const c10d::GatherOptions& options) {
  return launch(Operation::kGather, OpType::GATHER, options, first_list(outputs), inputs,
                [&](Call& call) {
                  set_root(call, options.rootRank, size_);
                  const at::Tensor& input = only(inputs);
                  call.dtype = dtype_of(input);
                  if (rank_ == call.root) {
                    set_list(call, view_of(input), views_of(only(outputs), input), rank_, size_);
                  } else {
                    check_no_list(outputs);
                    set_off_root(call, view_of(input), size_);
                  }
                });
}

Backend::Handle Backend::gather_single(at::Tensor& output, at::Tensor& input,
                                       const c10d::GatherOptions& options) {
  const at::TensorList outputs = rank_ == options.rootRank ? output : at::TensorList();
  return launch(Operation::kGather, OpType::GATHER, options, outputs, input, [&](Call& call) {
    set_root(call, options.rootRank, size_);
    call.flat = true;
    call.dtype = dtype_of(input);
    if (rank_ != call.root) return set_off_root(call, view_of(input), size_);
    set_flat(call, view_of(input), view_of(output, input), rank_, size_);
  });
}

Backend::Handle Backend::scatter(Tensors& outputs, std::vector<Tensors>& inputs,
                                 const c10d::ScatterOptions& options) {
  return launch(Operation::kScatter, OpType::SCATTER, options, outputs, first_list(inputs),
                [&](Call& call) {
                  set_root(call, options.rootRank, size_);
                  const at::Tensor& output = only(outputs);
                  call.dtype = dtype_of(output);
                  if (rank_ == call.root) {
                    set_list(call, view_of(output), views_of(only(inputs), output), rank_, size_);
                  } else {
                    check_no_list(inputs);
                    set_off_root(call, view_of(output), size_);
                  }
                });
}

Backend::Handle Backend::alltoall(Tensors& outputs, Tensors& inputs,
                                  const c10d::AllToAllOptions& options) {
  return launch(Operation::kAllToAll, OpType::ALLTOALL, options, outputs, inputs, [&](Call& call) {
    if (outputs.empty()) throw Refusal("passed no outputs.");
    const at::Tensor& first = outputs.front();
    call.dtype = dtype_of(first);
    set_all_to_all(call, views_of(outputs, first), views_of(inputs, first), rank_, size_);
  });
}

Backend::Handle Backend::alltoall_base(at::Tensor& output, at::Tensor& input,
                                       std::vector<int64_t>& output_splits,
                                       std::vector<int64_t>& input_splits,
                                       const c10d::AllToAllOptions& options) {
  Manner manner(options);
  manner.output_splits = output_splits;
  manner.input_splits = input_splits;
  return launch(
      Operation::kAllToAll, OpType::ALLTOALL_BASE, manner, output, input, [&](Call& call) {
        call.dtype = dtype_of(output);
        set_all_to_all(call, split_views(output, output, output_splits, size_, "output"),
                       split_views(input, output, input_splits, size_, "input"), rank_, size_);
      });
}

// DTensor passes lists of one, which need no agreement on a manifest.
Backend::Handle Backend::launch_each(Operation coalesced, Operation each, const Manner& manner,
                                     size_t count, at::TensorList outputs, at::TensorList inputs,
                                     c10::function_ref<void(Call&, size_t)> describe) {
  return launch(count == 1 ? each : coalesced, OpType::COALESCED, manner, outputs, inputs,
                [&](Call& call) {
                  if (count == 1) return describe(call, 0);
                  std::vector<Call> parts(count, part_of(call, each));
                  for (size_t i = 0; i < count; ++i) {
                    describe(parts[i], i);
                    call.op = parts[i].op;
                  }
                  for (const at::Tensor& output : outputs)
                    check_same_device(output, outputs.front());
                  set_parts(call, std::move(parts));
                });
}

Backend::Handle Backend::allreduce_coalesced(Tensors& tensors,
                                             const c10d::AllreduceCoalescedOptions& options) {
  return launch_each(Operation::kAllReduceCoalesced, Operation::kAllReduce, options, tensors.size(),
                     tensors, {}, [&](Call& call, size_t i) {
                       call.dtype = dtype_of(tensors[i]);
                       set_tensor(call, view_of(tensors[i]), /*written=*/true);
                       set_reduction(call, options.reduceOp);
                     });
}

// outputs[rank][i] is for that rank's inputs[i].
Backend::Handle Backend::allgather_coalesced(std::vector<Tensors>& outputs, Tensors& inputs,
                                             const c10d::AllgatherOptions& options) {
  Tensors all;
  for (const Tensors& list : outputs) all.insert(all.end(), list.begin(), list.end());
  return launch_each(Operation::kAllGatherCoalesced, Operation::kAllGather, options,
                     std::max(inputs.size(), size_t{!all.empty()}), all, inputs,
                     [&](Call& call, size_t i) {
                       Tensors parts;
                       for (const Tensors& list : outputs) {
                         check_same_length(list.size(), inputs.size());
                         parts.push_back(list[i]);
                       }
                       call.dtype = dtype_of(inputs[i]);
                       set_list(call, view_of(inputs[i]), views_of(parts, inputs[i]), rank_, size_);
                       call.scattered = are_scattered(parts);
                     });
}

Backend::Handle Backend::allgather_into_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                                         const c10d::AllgatherOptions& options) {
  return launch_each(
      Operation::kAllGatherCoalesced, Operation::kAllGather, options,
      std::max(outputs.size(), inputs.size()), outputs, inputs, [&](Call& call, size_t i) {
        check_same_length(outputs.size(), inputs.size());
        call.dtype = dtype_of(inputs[i]);
        set_flat(call, view_of(inputs[i]), view_of(outputs[i], inputs[i]), rank_, size_);
      });
}

Backend::Handle Backend::reduce_scatter_tensor_coalesced(
    Tensors& outputs, Tensors& inputs, const c10d::ReduceScatterOptions& options) {
  return launch_each(
      Operation::kReduceScatterCoalesced, Operation::kReduceScatter, options,
      std::max(outputs.size(), inputs.size()), outputs, inputs, [&](Call& call, size_t i) {
        check_same_length(outputs.size(), inputs.size());
        call.dtype = dtype_of(outputs[i]);
        set_flat(call, view_of(outputs[i]), view_of(inputs[i], outputs[i]), rank_, size_);
        set_reduction(call, options.reduceOp);
      });
}

}  // namespace densecoll
