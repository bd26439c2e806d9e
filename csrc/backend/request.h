#pragma once

#include <functional>
#include <torch/csrc/distributed/c10d/Types.hpp>
#include <torch/csrc/distributed/c10d/Work.hpp>

#include "engine/execute.h"
#include "engine/p2p/message.h"

namespace densecoll {

// Called once, before the call is seen to end, or on NCCL when it has been queued. `peer` is that
// of a message.
using OnEnd = std::function<void(const Failure&, int peer)>;

// torch's options for a collective, and the arguments that a Call keeps only in another form.
struct Manner {
  Manner(bool async) : async(async) {}
  Manner(const auto& options) : async(options.asyncOp), timeout(options.timeout) {
    if constexpr (requires { options.reduceOp; }) op = &options.reduceOp;
  }

  bool is_premul_sum() const { return op && op->op_ == c10d::ReduceOp::PREMUL_SUM; }

  bool async;
  Timeout timeout = c10d::kUnsetTimeout;
  const c10d::ReduceOp* op = nullptr;
  at::IntArrayRef output_splits, input_splits;  // Of an all_to_all of single tensors.
  // These two are for a barrier on NCCL: its GPU, and what else its wait() waits for.
  std::optional<c10::Device> barrier_device;
  std::function<void(const OperationContext&)> await_on_host;
  Executor host_barrier;  // Runs a barrier on the host that involves a GPU. Otherwise null.
};

// A call's tensors, and how torch wants it run.
struct Request {
  c10d::OpType type;
  bool async;
  at::TensorList outputs;
  at::TensorList inputs;
  OnEnd on_end;                    // May be null.
  const Manner* manner = nullptr;  // Null for a message, and for a direct call on the CPU.

  void end(const Failure& failure = {}) const {
    if (on_end) on_end(failure, kAnySource);
  }
  // The storages to keep alive. A tensor would not do, since assigning to .data frees its memory.
  std::vector<c10::Storage> storages() const {
    std::vector<c10::Storage> found;
    for (at::TensorList tensors : {inputs, outputs}) {
      for (const at::Tensor& tensor : tensors) {
        if (tensor.has_storage()) found.push_back(tensor.storage());
      }
    }
    return found;
  }
};

// A send or a receive, whose arguments have been checked.
struct MessageCall {
  Call call;
  int peer;
  int64_t tag;
  at::Tensor tensor;
  OnEnd on_end;  // Null once a work has taken it over.

  bool sends() const { return call.operation == Operation::kSend; }
  // Tells the observers that the message will never be posted.
  void withdraw(const char* why) const {
    if (on_end) on_end(Fault(why, Fault::kWithdrawn), peer);
  }
  const Block& block() const { return call.blocks.front(); }
  Request request() const {
    return {.type = sends()              ? c10d::OpType::SEND
                    : peer == kAnySource ? c10d::OpType::RECVANYSOURCE
                                         : c10d::OpType::RECV,
            .async = true,
            .outputs = tensor,
            .inputs = {},
            .on_end = on_end};
  }
};

}  // namespace densecoll
