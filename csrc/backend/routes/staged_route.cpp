#include <c10/core/StreamGuard.h>

#include "backend/routes/gpu_stager.h"
#include "backend/routes/route.h"
#include "backend/work/combined_work.h"
#include "backend/work/message_work.h"
#include "transport/staged/staged_connection.h"

namespace densecoll {
namespace {

// Moves GPU tensors over a host connection. A collective is over when its last kernel is, so wait()
// needs to order no stream, and holding the tensors until then keeps their memory from being
// reused.
class StagedRoute final : public Route, public std::enable_shared_from_this<StagedRoute> {
 public:
  StagedRoute(Setup setup, bool device_pointers, int64_t workspace_bytes)
      : Route(setup, Gpu(setup.device)),
        device_pointers_(device_pointers),
        most_bytes_(workspace_bytes) {}

  Handle launch(Call&& call, const Request& request) override {
    refuse_capture();
    call.unexportable = !is_exportable(request.inputs) || !is_exportable(request.outputs);
    const Executor executor =
        [self = shared_from_this(), inputs = std::make_shared<Event>(gpu_->current_stream())](
            const Call& call, const OperationContext& context, HostConnection* host) {
          // Before anything is queued or agreed, so that this wait can still be cancelled.
          inputs->await(context);
          self->run(call, context, *host);
        };
    return run_or_queue(call, executor, request);
  }

  Handle post(std::span<MessageCall> messages, bool) override {
    refuse_capture();
    std::call_once(making_stager_, [&] {
      stager_ =
          std::make_shared<GpuStager>(*gpu_, setup_.rank, setup_.group->progress_engine()->limits(),
                                      device_pointers_, most_bytes_, message_traffic_);
      has_stager_ = true;
    });
    const auto ready = [inputs = std::make_shared<Event>(gpu_->current_stream())] {
      return inputs->reached();
    };
    std::vector<Handle> works;
    for (MessageCall& message : messages) {
      stager_->set_timeout(message.call.timeout);
      message.call.unexportable = !is_exportable(message.tensor);
      works.push_back(MessageWork::posted(setup_, message, stager_, ready, gpu_));
    }
    return works.size() == 1 ? works.front() : combine(setup_.rank, std::move(works));
  }

  void abort() override {
    if (has_stager_) stager_->abort();
    Route::abort();
  }

 private:
  // Programs change torch's allocator while they run, so each tensor is checked.
  bool is_exportable(at::TensorList tensors) const {
    return !device_pointers_ || std::ranges::all_of(tensors, [&](const at::Tensor& tensor) {
      return tensor.numel() == 0 || cuda_is_ipc_capable(tensor.const_data_ptr());
    });
  }

  void refuse_capture() const {
    if (!gpu_->is_capturing()) return;
    throw Refusal("is capturing a CUDA graph, which only NCCL allows. This group uses " +
                  setup_.transport + ": " + setup_.reason + ".");
  }

  // The group lets one thread at a time in here.
  void run(const Call& call, const OperationContext& context, Connection& host) {
    const DeviceScope scope(gpu_->device());
    const c10::StreamGuard guard(gpu_->own_stream());
    const auto await_packed = [&] { gpu_->await_own_kernels(context); };
    StagedConnection staged(host, {device_pointers_, most_bytes_, workspace(host), await_packed});
    try {
      const std::unique_ptr<Kernels> kernels = current_kernels(gpu_->device());
      execute(call, context, {host, staged, *kernels, setup_.rules, *traffic_});
      gpu_->await_own_kernels(context);
    } catch (...) {
      // Nothing may be written after the error. The workspace stays with the route, until the group
      // has ended its transfers.
      if (!gpu_->drain()) new auto(memory_);
      throw;
    }
    if (device_pointers_) memory_ = {};  // For the device's other groups.
  }

  // Allocates the whole workspace up front, since running out of memory in mid-transfer would leave
  // the peers waiting.
  std::span<std::byte> workspace(const Connection& host) {
    const size_t bytes = StagedConnection::workspace_bytes(host, most_bytes_);
    if (!memory_) {
      memory_ =
          device_pointers_ ? lease_exportable(gpu_->device(), bytes) : gpu_->allocate_pinned(bytes);
    }
    return {static_cast<std::byte*>(memory_.mutable_data()), bytes};
  }

  const bool device_pointers_;
  const int64_t most_bytes_;
  c10::Storage memory_;
  std::once_flag making_stager_;
  std::shared_ptr<GpuStager> stager_;
  std::atomic<bool> has_stager_{false};  // Publishes the stager.
};

}  // namespace

std::shared_ptr<Route> make_staged_route(Route::Setup setup, bool device_pointers,
                                         int64_t workspace_bytes) {
  return std::make_shared<StagedRoute>(std::move(setup), device_pointers, workspace_bytes);
}

}  // namespace densecoll
