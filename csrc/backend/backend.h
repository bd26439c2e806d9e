#pragma once

#include <atomic>
#include <memory>
#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "engine/group.h"

namespace densecoll {

// torch's view of a group: it turns tensors into calls. Any thread may call it, but every rank must
// make its calls in the same order.
class Backend final : public c10d::Backend {
 public:
  using Tensors = std::vector<at::Tensor>;
  using Handle = c10::intrusive_ptr<c10d::Work>;
  using Choice = std::pair<std::string, std::string>;  // A transport's name, and why it is used.

  Backend(std::shared_ptr<Transport> transport, Choice choice, const Kernels& kernels, bool exact,
          Timeout timeout);
  ~Backend() override { group_->close(); }

  Handle allgather(std::vector<Tensors>& outputs, Tensors& inputs,
                   const c10d::AllgatherOptions& options) override;
  Handle _allgather_base(at::Tensor& output, at::Tensor& input,
                         const c10d::AllgatherOptions& options) override;
  Handle reduce_scatter(Tensors& outputs, std::vector<Tensors>& inputs,
                        const c10d::ReduceScatterOptions& options) override;
  Handle _reduce_scatter_base(at::Tensor& output, at::Tensor& input,
                              const c10d::ReduceScatterOptions& options) override;
  Handle allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) override;
  Handle broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) override;
  Handle barrier(const c10d::BarrierOptions& options) override;

  const std::string getBackendName() const override { return "densecoll"; }
  void setTimeout(Timeout timeout) override { timeout_ = timeout; }
  void setSequenceNumberForGroup() override {}  // Every rank counts from zero.
  uint64_t getSequenceNumberForGroup() override { return group_->sequence(); }
  void shutdown() override { group_->close(); }
  void abort() override { group_->abort(); }

  const Choice& choice() const { return choice_; }
  const Traffic& traffic() const { return *traffic_; }

 private:
  // `describe` adds the operands to the call, or throws Refusal.
  template <class CallOptions, class Describe>
  Handle launch(Operation operation, c10d::OpType type, const CallOptions& options,
                at::TensorList outputs, at::TensorList inputs, Describe describe);

  const Choice choice_;
  const std::shared_ptr<const Traffic> traffic_;
  const std::shared_ptr<Group> group_;
  std::atomic<Timeout> timeout_;  // Publishes nothing but itself.
};

}  // namespace densecoll
