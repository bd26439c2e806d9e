#pragma once

#include <memory>
#include <optional>
#include <string>
#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "backend/request.h"
#include "device/gpu.h"
#include "engine/execute.h"
#include "engine/group.h"

namespace densecoll {

// How a backend moves the tensors of one device: it gives a call its connection, kernels and
// stream. Any thread may call it.
class Route {
 public:
  using Handle = c10::intrusive_ptr<c10d::Work>;

  struct Setup {
    int rank;
    c10::Device device;
    std::string transport;
    std::string reason;
    std::shared_ptr<Group> group;  // Routes may share one.
    Rules rules;
  };

  virtual ~Route() = default;

  const Setup& setup() const { return setup_; }
  const std::optional<Gpu>& gpu() const { return gpu_; }
  // Collectives and messages may run on different threads, so each has its own counters.
  const Traffic& traffic() const { return *traffic_; }
  const Traffic& message_traffic() const { return *message_traffic_; }
  c10d::ErrorType error() const;

  // Throws DistBackendError, or Refusal before the peers know of the call. A plain call on NCCL
  // may give no work.
  virtual Handle launch(Call&& call, const Request& request) = 0;
  // Tells the peers of a call with bad arguments, so that they raise too and all stay in step.
  // Returns its sequence number.
  virtual uint64_t refuse(Call call);
  // Posts one message, or those of a batch. Throws Refusal before it has posted any.
  virtual Handle post(std::span<MessageCall> messages, bool batched) = 0;

  virtual void close() { setup_.group->close(); }
  virtual void abort() { setup_.group->abort(); }

 protected:
  Route(Setup setup, std::optional<Gpu> gpu) : setup_(std::move(setup)), gpu_(std::move(gpu)) {}

  // For a call that is over when its executor returns: runs it here, or on the group's thread.
  Handle run_or_queue(Call& call, const Executor& executor, const Request& request) const;
  // An executor that gets only as far as the agreement.
  Executor refusing() const;

  const Setup setup_;
  const std::optional<Gpu> gpu_;
  const std::shared_ptr<Traffic> traffic_ = std::make_shared<Traffic>();
  const std::shared_ptr<Traffic> message_traffic_ = std::make_shared<Traffic>();
};

// For a GPU's tensors over the group's host connection.
std::shared_ptr<Route> make_staged_route(Route::Setup setup, bool device_pointers,
                                         int64_t workspace_bytes);

}  // namespace densecoll
