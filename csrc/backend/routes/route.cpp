#include "backend/routes/route.h"

#include "backend/work/work.h"
#include "kernels/cpu/cpu_kernels.h"

namespace densecoll {

Executor Route::refusing() const {
  return executor_with(cpu_kernels("portable"), setup_.rules, traffic_);
}

uint64_t Route::refuse(Call call) {
  return setup_.group->submit(std::move(call), refusing(), [](const Failure&) {});
}

c10d::ErrorType Route::error() const {
  const Failure failure = setup_.group->failure();
  if (!failure) return c10d::ErrorType::SUCCESS;
  return failure->kind == Fault::kTimeout ? c10d::ErrorType::TIMEOUT : c10d::ErrorType::COMM_ERROR;
}

Route::Handle Route::run_or_queue(Call& call, const Executor& executor,
                                  const Request& request) const {
  if (Failure failure; !request.async && setup_.group->try_run(call, executor, failure)) {
    if (!failure) return Work::completed(setup_.rank, request, gpu_);
    request.end(failure);
    if (gpu_) gpu_->keep_for_kernels(request.storages());
    raise(*failure);
  }
  auto work = Work::queued(setup_.rank, request, gpu_, setup_.group, std::move(call), executor);
  if (!request.async) work->wait();
  return work;
}

}  // namespace densecoll
