#pragma once

#include <functional>
#include <torch/csrc/distributed/c10d/Work.hpp>

#include "engine/p2p/message.h"

namespace densecoll {

// Called once, before the call is seen to end, or on NCCL when it has been queued. `peer` is that
// of a message.
using OnEnd = std::function<void(const Failure&, int peer)>;

// A call's tensors, and how torch wants it run.
struct Request {
  c10d::OpType type;
  bool async;
  at::TensorList outputs;
  at::TensorList inputs;
  // What a barrier waits for before it exchanges headers.
  std::function<void(const OperationContext&)> first;
  OnEnd on_end;  // May be null.
  // What a barrier waits for afterwards.
  std::function<void(const OperationContext&)> last = nullptr;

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
  OnEnd on_end;

  bool sends() const { return call.operation == Operation::kSend; }
  const Block& block() const { return call.blocks.front(); }
  Request request() const {
    return {.type = sends()              ? c10d::OpType::SEND
                    : peer == kAnySource ? c10d::OpType::RECVANYSOURCE
                                         : c10d::OpType::RECV,
            .async = true,
            .outputs = tensor,
            .inputs = {},
            .first = nullptr,
            .on_end = on_end};
  }
};

}  // namespace densecoll
