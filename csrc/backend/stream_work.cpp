#include "backend/stream_work.h"

#include "backend/work.h"

namespace densecoll {

StreamWork::StreamWork(int rank, const Request& request, const Gpu& gpu, std::weak_ptr<Route> route,
                       std::string error_prefix)
    : c10d::Work(rank, request.type),
      gpu_(gpu),
      route_(std::move(route)),
      prefix_(std::move(error_prefix)),
      outputs_(request.outputs.vec()),
      done_(gpu.current_stream()),
      future_(new_future(gpu.prevents(Hazard::kFuture) ? std::optional(gpu) : std::nullopt)) {
  // It marks the current stream, and makes whoever uses the value wait for that.
  future_->markCompleted(c10::IValue(outputs_));
  if (request.end_event) request.end_event();
}

StreamWork::~StreamWork() {
  drop_future(future_, gpu_);
}

void StreamWork::synchronize() {
  gpu_.order(Hazard::kOutputs, done_, gpu_.current_stream());
}

bool StreamWork::wait(std::chrono::milliseconds timeout) {
  synchronize();
  if (timeout <= kNoTimeout) return true;
  Stop stop;
  const Task task{"", 0, "", rank_, timeout, stop};
  try {
    gpu_.await(Hazard::kOutputs, done_, &task);
  } catch (const std::runtime_error&) {
    stop.request(Stop::kExpiry, timeout);  // Unless it was Ctrl-C.
    if (const std::shared_ptr<Route> route = route_.lock()) route->abort();
    raise(prefix_ + stop.reason(rank_) + " The group was aborted.");
  }
  return true;
}

}  // namespace densecoll
