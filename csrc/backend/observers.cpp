// Tells the profiler, the flight recorder and the log of each call, and the stall warning of the
// calls that are waiting.

#include "backend/backend.h"
#include "backend/profiling.h"
#include "base/log.h"
#include "engine/p2p/progress_engine.h"
#include "engine/trace.h"

namespace densecoll {
namespace {

// Only a profiler or a log makes the result too large for std::function to hold in place.
OnEnd ending(uint64_t record, std::function<void()> end_event) {
  if (!end_event) {
    return [record](const Failure& failure, int sender) {
      end_flight_record(record, failure, sender);
    };
  }
  return [record, end_event = std::move(end_event)](const Failure& failure, int sender) {
    end_flight_record(record, failure, sender);
    end_event();
  };
}

int64_t elements_in(at::TensorList tensors) {
  int64_t count = 0;
  for (const at::Tensor& tensor : tensors) count += tensor.numel();
  return count;
}

void describe_operands(FlightRecord& record, const Call& call, at::TensorList outputs,
                       at::TensorList inputs) {
  const bool gathers =
      call.operation == Operation::kAllGather || call.operation == Operation::kGather;
  const at::TensorList own = gathers || outputs.empty() ? inputs : outputs;
  const at::IntArrayRef shape = own.empty() ? at::IntArrayRef() : own.front().sizes();
  record.operation = call.operation;
  record.timeout = call.timeout;
  record.shape.assign(shape.begin(), shape.end());
  record.dtype = own.empty() ? at::kByte : own.front().scalar_type();
  record.input_count = elements_in(inputs);
  record.output_count = elements_in(outputs);
  record.even = std::ranges::adjacent_find(call.blocks, std::not_equal_to{}, &Block::count) ==
                call.blocks.end();
}

std::string message_subject(const GroupLabel& group, Operation operation, int peer, int64_t tag) {
  return c10::str(operation == Operation::kSend ? "send to " : "recv from ",
                  peer == kAnySource ? "any rank" : c10::str("rank ", group.global_ranks[peer]),
                  tag == 0 || tag != static_cast<int>(tag) ? "" : c10::str(" with tag ", tag),
                  " in group \"", group.name, "\"");
}

}  // namespace

OnEnd Backend::observe(const Call& call, const Route& route, at::TensorList outputs,
                       at::TensorList inputs) const {
  const std::shared_ptr<Group>& group = route.setup().group;
  const uint64_t sequence = group->inherited() ? 0 : group->sequence() + 1;
  if (const std::optional<int> logged_as = route.setup().rules.logged_as) {
    log_line(*logged_as,
             log_subject(call.operation, sequence, call.group) + " starts" + log_operands(call));
  }
  const uint64_t record = begin_flight_record([&](FlightRecord& record) {
    if (record.group != label_) record.group = label_;
    const bool on_stream = call.on_gpu && nccl_route();
    record.state = on_stream ? FlightRecord::kOnStream : FlightRecord::kPending;
    record.on_gpu_route = group != cpu_->setup().group;
    record.sequence = sequence;
    describe_operands(record, call, outputs, inputs);
  });
  const at::TensorList shown = inputs.empty() ? outputs : inputs;
  std::function<void()> end_event = begin_event(event_title(call.operation), shown);
  // Tools look for torch's name of a call on NCCL, which only the chunks of this one would have.
  if (end_event && &route == nccl_route() && !call.forwarded && call.splits() && !call.flat) {
    end_event = [ours = end_event, nccls = begin_event(name(call.operation), shown, "nccl")] {
      if (nccls) nccls();
      ours();
    };
  }
  return ending(record, std::move(end_event));
}

OnEnd Backend::observe(const MessageCall& message, bool on_stream) const {
  const Operation operation = message.call.operation;
  const uint64_t record = begin_flight_record([&](FlightRecord& record) {
    if (record.group != label_) record.group = label_;
    record.state = on_stream ? FlightRecord::kOnStream : FlightRecord::kPending;
    record.on_gpu_route = false;
    record.sequence = 0;
    record.peer = message.peer;
    describe_operands(record, message.call, message.tensor, {});
  });
  // A monitored barrier has one event for all of its messages.
  const bool is_programs = message.tag == static_cast<int>(message.tag);
  const std::string_view title = message.peer == kAnySource ? "recvAnySource" : name(operation);
  OnEnd end = ending(record, is_programs ? begin_event(title, message.tensor) : nullptr);
  const std::optional<int> logged_as = cpu_->setup().rules.logged_as;
  if (!logged_as) return end;

  const std::string operands = log_operands(message.call);
  log_line(*logged_as,
           message_subject(*label_, operation, message.peer, message.tag) + " starts" + operands);
  return [=, group = label_, tag = message.tag, began = Clock::now()](const Failure& failure,
                                                                      int peer) {
    const auto took = std::chrono::ceil<std::chrono::microseconds>(Clock::now() - began);
    log_line(*logged_as,
             c10::str(message_subject(*group, operation, peer, tag), " ends", operands, "; ",
                      failure ? "failed: " + failure->words
                              : c10::str(on_stream ? "queued in " : "", took.count(), " us")));
    end(failure, peer);
  };
}

std::optional<std::pair<Timeout, std::vector<Backend::Wait>>> Backend::Watch::look() {
  const std::lock_guard lock(mutex);
  if (!backend || backend->ended_) return std::nullopt;
  return std::pair(backend->timeout_.load(), backend->waits());
}

std::vector<Backend::Wait> Backend::waits() const {
  std::vector<Wait> found;
  const auto add_waits_of = [&](const Group& group, const char* lane, bool runs_collectives) {
    if (const auto call = runs_collectives ? group.running_call() : std::nullopt) {
      found.push_back({c10::str(lane, "/", call->second),
                       log_subject(call->first, call->second, label_->name), true});
    }
    if (!group.progress_engine()) return;
    for (const auto& [operation, peer, tag, since] : group.progress_engine()->awaited()) {
      const std::string subject = message_subject(*label_, operation, peer, tag);
      found.push_back({c10::str(subject, since.time_since_epoch().count()), subject, false});
    }
  };
  const std::shared_ptr<Group>& host = cpu_->setup().group;
  add_waits_of(*host, "cpu", true);
  const Route* const gpu = gpu_;
  if (!gpu || gpu->setup().group == host) return found;
  // On NCCL a call returns before the peers have made it, and only the checker knows of that.
  CallChecker* const checker = gpu_checker();
  const bool is_checked = checker && gpu->setup().rules.agreeing != Agreeing::kAlways;
  add_waits_of(*gpu->setup().group, "gpu", !is_checked);
  if (const auto call = is_checked ? checker->first_unmatched() : std::nullopt) {
    found.push_back({"nccl/" + call->substr(call->find('#') + 1),
                     c10::str(*call, " on NCCL in group \"", label_->name, "\""), true});
  }
  return found;
}

}  // namespace densecoll
