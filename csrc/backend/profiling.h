#pragma once

#include <ATen/ThreadLocalState.h>
#include <ATen/record_function.h>

#include <functional>
#include <memory>

#include "base/torch_versions.h"
#include "engine/call.h"

namespace densecoll {

// Identifies the profiler that is recording this thread, or is 0. A profiler gives up its
// callback's handle as it stops, and no other gets the same.
inline at::CallbackHandle running_profiler() {
  struct State : torch::profiler::impl::ProfilerStateBase {
    using ProfilerStateBase::handle_;
  };
  return with_profiler_state([](const auto* state) { return state ? state->*&State::handle_ : 0; });
}

// Begins a profiler event `<backend>:<title>`, and returns a function that ends it on any thread.
// Returns null, at no cost, unless a profiler is running. The event must end before the call is
// seen to complete, since the program may then stop the profiler at once.
inline std::function<void()> begin_event(std::string_view title, at::TensorList inputs,
                                         std::string_view backend = "densecoll") {
  auto callbacks = at::getStepCallbacksUnlessEmpty(at::RecordScope::USER_SCOPE);
  if (!callbacks) return nullptr;
  const auto event = std::make_shared<at::RecordFunction>(*std::move(callbacks));
  event->_setAsync();
  const std::vector<c10::IValue> values(inputs.begin(), inputs.end());
  event->before(c10::str(backend, ":", title),
                c10::ArrayRef<const c10::IValue>(values.data(), values.size()));
  return at::wrapPropagateTLSState([event, profiler = running_profiler()] {
    if (profiler == 0 || profiler == running_profiler()) return event->end();
    // The profiler has stopped, and freed the record that end() or the destructor would write to.
    new auto(event);
  });
}

// As in torch's own backends, a composite call goes by the name of its plain form.
inline std::string_view event_title(Operation operation) {
  switch (operation) {
    case Operation::kAllGatherCoalesced:
      return name(Operation::kAllGather);
    case Operation::kReduceScatterCoalesced:
      return name(Operation::kReduceScatter);
    case Operation::kAllReduceCoalesced:
    case Operation::kSparseAllReduce:
      return name(Operation::kAllReduce);
    default:
      return name(operation);
  }
}

}  // namespace densecoll
