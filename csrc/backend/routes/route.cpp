#include "backend/routes/route.h"

#include "backend/work/message_work.h"
#include "backend/work/work.h"
#include "kernels/cpu/cpu_kernels.h"

namespace densecoll {
namespace {

class HostRoute final : public Route {
 public:
  HostRoute(Setup setup, const Kernels& kernels)
      : Route(std::move(setup), std::nullopt),
        executor_(executor_with(kernels, setup_.rules, traffic_)),
        stager_(std::make_shared<HostStager>(kernels, setup_.group->progress_engine()->limits(),
                                             message_traffic_)) {}

  Handle launch(Call& call, const Request& request) override {
    call.executor = executor_;
    if (request.first || request.last) {
      call.executor = [first = request.first, then = executor_, last = request.last](
                          Call& call, const OperationContext& context, HostConnection* host) {
        if (first) first(context);
        then(call, context, host);
        if (!last) return;
        host->finish();  // So the peers know that this rank has completed the barrier.
        last(context);
      };
    }
    return run_or_queue(call, request);
  }

  // CPU messages need no batch, so the backend posts each as it is made.
  Handle post(std::span<MessageCall> messages, bool) override {
    return MessageWork::posted(setup_, std::move(messages.front()), stager_, nullptr, std::nullopt);
  }

 private:
  const Executor executor_;
  const std::shared_ptr<Stager> stager_;
};

}  // namespace

Executor Route::refusing() const {
  return executor_with(cpu_kernels("portable"), setup_.rules, traffic_);
}

uint64_t Route::refuse(Call call) {
  call.executor = refusing();
  return setup_.group->submit(std::move(call), [](const Failure&) {});
}

c10d::ErrorType Route::error() const {
  const Failure failure = setup_.group->failure();
  if (!failure) return c10d::ErrorType::SUCCESS;
  return is_timeout(*failure) ? c10d::ErrorType::TIMEOUT : c10d::ErrorType::COMM_ERROR;
}

Route::Handle Route::run_or_queue(Call& call, const Request& request) const {
  if (Failure failure; !request.async && setup_.group->try_run(call, failure)) {
    if (!failure) return Work::completed(setup_.rank, request, gpu_);
    request.end(failure);
    if (gpu_) gpu_->keep_for_kernels(request.storages());
    raise(*failure);
  }
  auto work = Work::queued(setup_.rank, request, gpu_, setup_.group, std::move(call));
  if (!request.async) work->wait();
  return work;
}

std::shared_ptr<Route> make_host_route(Route::Setup setup, const Kernels& kernels) {
  return std::make_shared<HostRoute>(std::move(setup), kernels);
}

}  // namespace densecoll
