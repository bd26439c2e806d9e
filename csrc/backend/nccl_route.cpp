#include <c10/core/StreamGuard.h>

#include <map>
#include <mutex>

#include "backend/nccl_messages.h"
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
        workspace_(gpu_, lane_bytes),
        messages_(channel_, gpu_, lane_bytes, *traffic_) {}

  Handle launch(Call& call, const Request& request) override {
    const std::lock_guard lock(mutex_);
    const c10::Stream callers = gpu_.current_stream();
    const c10::Stream stream = request.async ? gpu_.own_stream() : callers;
    const c10::StreamGuard guard(stream);
    std::exception_ptr harmless;
    call.executor = [&](Call& call, const Task& task, Transport& host) {
      if (request.async) follow(callers, stream, request);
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

  void check(const Posting& posting, bool batched) const override {
    const std::string remedy = " Set DENSECOLL_CUDA=mpi or host, or pass CPU tensors.";
    if (ended_) throw Refusal("used a group that was destroyed or aborted.");
    if (posting.peer == kAnySource) {
      throw Refusal("named no source, but NCCL cannot receive from any rank." + remedy);
    }
    if (posting.tag != 0) {
      throw Refusal("passed a tag, but NCCL matches messages by their order alone." + remedy);
    }
    if (posting.peer == setup_.rank && !batched) {
      throw Refusal("is its own peer, which NCCL allows only in batch_isend_irecv.");
    }
  }

  // torch gives each pair a stream, so that one pair never waits for another. So does this.
  Handle post(Posting posting) override {
    const std::lock_guard lock(mutex_);
    auto found = pair_streams_.find(posting.peer);
    if (found == pair_streams_.end()) {
      found = pair_streams_.emplace(posting.peer, gpu_.another_stream()).first;
    }
    return queue_on(found->second, posting.request(), posting, [&] { messages_.queue(posting); });
  }

  bool needs_batches() const override { return true; }

  Handle post_batch(std::vector<Posting> postings) override {
    const std::lock_guard lock(mutex_);
    std::vector<at::Tensor> tensors;
    for (const Posting& posting : postings) tensors.push_back(posting.tensor);
    const auto end_events = [&] {
      for (const Posting& posting : postings) {
        if (posting.end_event) posting.end_event();
      }
    };
    return queue_on(gpu_.own_stream(),
                    {c10d::OpType::COALESCED, /*async=*/true, tensors, {}, nullptr, end_events},
                    postings.front(), [&] {
                      meet_over_nccl(channel_, gpu_, postings.front().call.timeout, has_met_);
                      messages_.queue_batch(postings);
                    });
  }

  void connect() override {
    const std::lock_guard lock(mutex_);
    channel_.backend().eagerConnectSingleDevice(setup_.device);
    has_met_ = true;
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

  void follow(c10::Stream callers, c10::Stream ours, const Request& request) const {
    gpu_.order(Hazard::kInputs, Mark(callers), ours);
    for (at::TensorList tensors : {request.inputs, request.outputs}) {
      for (const at::Tensor& tensor : tensors) {
        gpu_.keep(Hazard::kTensorsFreed, tensor.storage(), ours);
      }
    }
  }

  Handle queue_on(c10::Stream stream, const Request& request, const Posting& first,
                  const auto& queue) {
    const c10::Stream callers = gpu_.current_stream();
    const c10::StreamGuard guard(stream);
    follow(callers, stream, request);
    queue();
    return c10::make_intrusive<StreamWork>(setup_.rank, request, gpu_, weak_from_this(),
                                           message_prefix(first.call, first.peer, first.tag));
  }

  // Returns the error if memory ran out before the peers heard anything, so that the call can be
  // made again.
  std::exception_ptr run(Call& call, const Task& task, Transport& host, c10::Stream stream) {
    StreamWorkspace::Use workspace(workspace_, stream);
    NcclTransport transport(channel_, gpu_, workspace, host, task.timeout, traffic_, has_met_);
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
  std::recursive_mutex mutex_;      // So that a signal handler gets the group's error.
  StreamWorkspace workspace_;
  const NcclMessages messages_;
  std::map<int, c10::Stream> pair_streams_;
  bool has_met_ = false;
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
