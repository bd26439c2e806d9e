#include "backend/route.h"

#include "backend/work.h"
#include "kernels/cpu/cpu_kernels.h"

namespace densecoll {
namespace {

class HostRoute final : public Route {
 public:
  HostRoute(Setup setup, const Kernels& kernels, std::shared_ptr<Traffic> traffic)
      : Route(std::move(setup), std::move(traffic)), kernels_(kernels) {}

  Handle launch(Call& call, const Request& request) override {
    call.executor = executor_with(kernels_, setup_.rules);
    if (request.first) {
      call.executor = [first = request.first, then = std::move(call.executor)](
                          Call& call, const Task& task, Transport& transport) {
        first(task);
        then(call, task, transport);
      };
    }
    return run_or_queue(call, request, std::nullopt);
  }

 private:
  const Kernels& kernels_;
};

}  // namespace

Executor Route::refusing() const {
  return executor_with(cpu_kernels("portable"), setup_.rules);
}

uint64_t Route::refuse(Call call) {
  call.executor = refusing();
  return setup_.group->submit(std::move(call), [](const Failure&) {});
}

Route::Handle Route::run_or_queue(Call& call, const Request& request,
                                  const std::optional<Gpu>& gpu) const {
  if (Failure failure; !request.async && setup_.group->try_run(call, failure)) {
    if (failure) raise(*failure);
    return Work::completed(setup_.rank, request, gpu);
  }
  auto work = Work::queued(setup_.rank, request, gpu, setup_.group, std::move(call));
  if (!request.async) work->wait();
  return work;
}

std::shared_ptr<Route> make_host_route(Route::Setup setup, const Kernels& kernels,
                                       std::shared_ptr<Traffic> traffic) {
  return std::make_shared<HostRoute>(std::move(setup), kernels, std::move(traffic));
}

}  // namespace densecoll
