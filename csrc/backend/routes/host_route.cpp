#include "backend/routes/host_route.h"

#include "backend/threaded_kernels.h"
#include "backend/work/message_work.h"

namespace densecoll {

HostRoute::HostRoute(Setup setup, const Kernels& kernels, int cores)
    : Route(std::move(setup), std::nullopt),
      executor_(executor_with(kernels, setup_.rules, traffic_)),
      blocking_executor_(executor_with(threaded_kernels(kernels, cores), setup_.rules, traffic_)),
      stager_(std::make_shared<HostStager>(kernels, setup_.group->progress_engine()->limits(),
                                           message_traffic_)) {}

Route::Handle HostRoute::launch(Call&& call, const Request& request) {
  const Manner* const manner = request.manner;
  if (manner && manner->host_barrier) return run_or_queue(call, manner->host_barrier, request);
  return run_or_queue(call, request.async ? executor_ : blocking_executor_, request);
}

Route::Handle HostRoute::post(std::span<MessageCall> messages, bool) {
  return MessageWork::posted(setup_, messages.front(), stager_, nullptr, std::nullopt);
}

}  // namespace densecoll
