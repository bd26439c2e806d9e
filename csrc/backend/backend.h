#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <mutex>
#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "backend/route.h"

namespace densecoll {

// torch's view of a group: it turns tensors into calls. Any thread may call it, but every rank must
// make its calls in the same order.
class Backend final : public c10d::Backend {
 public:
  using Tensors = std::vector<at::Tensor>;
  using Handle = c10::intrusive_ptr<c10d::Work>;
  // Collective. Makes the route for a GPU, when the first tensor on one is passed.
  using Connect = std::function<std::shared_ptr<Route>(c10::Device, const Backend&)>;

  // `second` is for the GPU's route, if that is to have a transport of its own on the host.
  Backend(int size, std::shared_ptr<Route> cpu, std::shared_ptr<Group> second, Connect connect,
          Timeout timeout);
  ~Backend() override;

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
  void setTimeout(Timeout timeout) override;
  void setSequenceNumberForGroup() override {}  // Every rank counts from zero.
  uint64_t getSequenceNumberForGroup() override;
  void shutdown() override;
  void abort() override;

  const Route& cpu_route() const { return *cpu_; }
  const Route* gpu_route() const { return gpu_; }  // Null until it is needed.
  const std::shared_ptr<Group>& second_group() const { return second_; }

 private:
  // `describe` adds the operands to the call, or throws Refusal.
  template <class CallOptions, class Describe>
  Handle launch(Operation operation, c10d::OpType type, const CallOptions& options,
                at::TensorList outputs, at::TensorList inputs, Describe describe);
  Route& route_for(c10::Device device);

  const std::shared_ptr<Route> cpu_;
  const std::shared_ptr<Group> second_;
  const Connect connect_;
  std::mutex connecting_;
  std::shared_ptr<Route> gpu_owner_;
  std::atomic<Route*> gpu_{nullptr};  // Publishes that route.
  std::atomic<bool> ended_{false};    // Publishes nothing but itself.
  std::atomic<Timeout> timeout_;      // Likewise.
};

}  // namespace densecoll
