#pragma once

#include "backend/routes/route.h"

namespace densecoll {

// Moves CPU tensors.
class HostRoute final : public Route {
 public:
  // A blocking call's large kernels may use so many `cores`. An asynchronous call uses one, since
  // the program may be computing on the others.
  HostRoute(Setup setup, const Kernels& kernels, int cores);

  Handle launch(Call&& call, const Request& request) override;
  // CPU messages need no batch, so the backend posts each as it is made.
  Handle post(std::span<MessageCall> messages, bool batched) override;

  const Executor& blocking_executor() const { return blocking_executor_; }

 private:
  const Executor executor_;
  const Executor blocking_executor_;
  const std::shared_ptr<Stager> stager_;
};

}  // namespace densecoll
