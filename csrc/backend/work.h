#pragma once

#include <memory>
#include <torch/csrc/distributed/c10d/Work.hpp>
#include <vector>

#include "engine/group.h"

namespace densecoll {

// Throws the message as torch.distributed.DistBackendError.
[[noreturn]] void raise(const std::string& message);

// torch's handle on one collective. Any thread may call it.
class Work final : public c10d::Work {
 public:
  // For a call that is already over.
  static c10::intrusive_ptr<Work> completed(int rank, c10d::OpType type,
                                            std::vector<at::Tensor> outputs);
  // Queues the call, and keeps its tensors' memory alive until it is over.
  static c10::intrusive_ptr<Work> queued(int rank, c10d::OpType type,
                                         std::vector<at::Tensor> outputs, at::TensorList inputs,
                                         const std::shared_ptr<Group>& group, Call call);

  Work(int rank, c10d::OpType type, std::vector<at::Tensor> outputs);

  // If `timeout` passes first, the group is aborted, so that nothing is written after the error.
  bool wait(std::chrono::milliseconds timeout = kNoTimeout) override;
  std::vector<at::Tensor> result() override { return outputs_; }
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override;

 private:
  const std::vector<at::Tensor> outputs_;
  // Null for a call that was never queued.
  c10::intrusive_ptr<c10::ivalue::Future> future_;
  std::weak_ptr<Group> group_;
  std::string prefix_;
};

}  // namespace densecoll
