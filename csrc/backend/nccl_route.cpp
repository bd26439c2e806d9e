#include <c10/core/StreamGuard.h>

#include <mutex>

#include "backend/route.h"
#include "backend/stream_work.h"
#include "backend/work.h"
#include "transport/c10d/nccl_transport.h"

namespace densecoll {
namespace {

// A collective is queued by the calling thread: on the caller's stream, or if it is asynchronous,
// on a stream of ours that follows that one.
class NcclRoute final : public Route, public std::enable_shared_from_this<NcclRoute> {
 public:
  NcclRoute(Setup setup, Channel channel, int64_t lane_bytes)
      : Route(std::move(setup), std::make_shared<Traffic>()),
        gpu_(setup_.device),
        channel_(std::move(channel)),
        workspace_(gpu_, lane_bytes) {}

  Handle launch(Call& call, const Request& request) override {
    const std::lock_guard lock(mutex_);
    const c10::Stream callers = gpu_.current_stream();
    const c10::Stream stream = request.async ? gpu_.own_stream() : callers;
    const c10::StreamGuard guard(stream);
    std::exception_ptr harmless;
    call.executor = [&](Call& call, const Task& task, Transport& host) {
      if (request.async) follow(callers, request);
      harmless = run(call, task, host, stream);
    };
    if (const Failure failure = run_here(call)) raise(*failure);
    if (harmless) std::rethrow_exception(harmless);
    if (!request.async) return Work::completed(setup_.rank, request, gpu_);
    return c10::make_intrusive<StreamWork>(
        setup_.rank, request, gpu_, weak_from_this(),
        error_prefix(name(call.operation), setup_.group->sequence(), call.group));
  }

  uint64_t refuse(Call call) override {
    const std::lock_guard lock(mutex_);
    call.executor = refusing();
    run_here(call);
    return setup_.group->sequence();
  }

  const Gpu* gpu() const override { return &gpu_; }
  void set_timeout(Timeout timeout) override { channel_.backend().setTimeout(timeout); }

  void close() override {
    Route::close();
    if (!ended_.exchange(true)) channel_.backend().shutdown();
  }

  void abort() override {
    Route::abort();
    ended_ = true;
    channel_.backend().abort();
  }

 private:
  // Nothing is ever ahead of it, since only this route uses the group.
  Failure run_here(Call& call) {
    Failure failure;
    setup_.group->try_run(call, failure);
    return failure;
  }

  void follow(c10::Stream callers, const Request& request) const {
    gpu_.order(Hazard::kInputs, Mark(callers), gpu_.own_stream());
    for (at::TensorList tensors : {request.inputs, request.outputs}) {
      for (const at::Tensor& tensor : tensors) {
        gpu_.keep(Hazard::kTensorsFreed, tensor.storage(), gpu_.own_stream());
      }
    }
  }

  // Returns the error if memory ran out before the peers heard anything, so that the call can be
  // made again.
  std::exception_ptr run(Call& call, const Task& task, Transport& host, c10::Stream stream) {
    StreamWorkspace::Use workspace(workspace_, stream);
    NcclTransport transport(channel_, gpu_, workspace, host, task.timeout, traffic_);
    std::exception_ptr harmless;
    try {
      execute(call, task, transport, *gpu_.accelerator().kernels(stream), setup_.rules);
    } catch (const c10::OutOfMemoryError&) {
      if (transport.has_spoken()) throw;
      harmless = std::current_exception();
    }
    workspace.finish();
    return harmless;
  }

  const Gpu gpu_;
  const Channel channel_;
  std::atomic<bool> ended_{false};  // Publishes nothing but itself.
  std::mutex mutex_;
  StreamWorkspace workspace_;
};

}  // namespace

std::shared_ptr<Route> make_nccl_route(Route::Setup setup, c10::intrusive_ptr<c10d::Backend> nccl,
                                       int64_t workspace_bytes) {
  const int64_t lane_bytes = NcclTransport::lane_bytes(nccl->getSize(), workspace_bytes);
  Channel channel(std::move(nccl), setup.device);
  if (!setup.group) {
    setup.group = Group::create(make_nccl_greeter(channel));
    if (setup.rules.agreeing == Agreeing::kAlways) setup.rules.agreeing = Agreeing::kNever;
  }
  return std::make_shared<NcclRoute>(std::move(setup), std::move(channel), lane_bytes);
}

}  // namespace densecoll
