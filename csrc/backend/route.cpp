#include "backend/route.h"

#include "backend/message_work.h"
#include "backend/work.h"
#include "backend/works.h"
#include "kernels/cpu/cpu_kernels.h"

namespace densecoll {
namespace {

class HostRoute final : public Route {
 public:
  HostRoute(Setup setup, const Kernels& kernels, std::shared_ptr<Traffic> traffic)
      : Route(std::move(setup), std::move(traffic)),
        kernels_(kernels),
        dock_(std::make_shared<HostDock>(kernels, setup_.group->mailroom()->profile())) {}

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

  Handle post(Posting posting) override {
    return MessageWork::posted(setup_, std::move(posting), dock_, nullptr, std::nullopt);
  }
  const Traffic* mail_traffic() const override { return &dock_->traffic; }

 private:
  const Kernels& kernels_;
  const std::shared_ptr<Dock> dock_;
};

}  // namespace

Executor Route::refusing() const {
  return executor_with(cpu_kernels("portable"), setup_.rules);
}

uint64_t Route::refuse(Call call) {
  call.executor = refusing();
  return setup_.group->submit(std::move(call), [](const Failure&) {});
}

Route::Handle Route::post_batch(std::vector<Posting> postings) {
  std::vector<Handle> works;
  for (Posting& posting : postings) works.push_back(post(std::move(posting)));
  return combine(setup_.rank, std::move(works));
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
