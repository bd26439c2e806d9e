#pragma once

#include "backend/route.h"

namespace densecoll {

// torch's handle on a call that is queued on a stream of the group's. Any thread may call it.
class StreamWork final : public c10d::Work {
 public:
  // While that stream is current, and nothing else has been queued on it.
  StreamWork(int rank, const Request& request, const Gpu& gpu, std::weak_ptr<Route> route,
             std::string error_prefix);
  ~StreamWork() override;

  // Orders the current stream. Only with a timeout does it block, as with torch's NCCL; if that
  // passes, the group is aborted.
  bool wait(std::chrono::milliseconds timeout = kNoTimeout) override;
  void synchronize() override;
  void blockCurrentStream() override { synchronize(); }
  bool isCompleted() override { return done_.reached(); }
  std::vector<at::Tensor> result() override { return outputs_; }
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override { return future_; }

 private:
  const Gpu gpu_;
  const std::weak_ptr<Route> route_;
  const std::string prefix_;
  const std::vector<at::Tensor> outputs_;
  const Mark done_;
  c10::intrusive_ptr<c10::ivalue::Future> future_;
};

}  // namespace densecoll
