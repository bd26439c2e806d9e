#pragma once

#include <ATen/ThreadLocalState.h>
#include <ATen/record_function.h>

#include <functional>
#include <memory>

#include "engine/call.h"

namespace densecoll {

// Begins an event `densecoll:<title>`, and returns what ends it, on any thread. That is null, and
// costs nothing, unless a profiler is running.
inline std::function<void()> begin_event(std::string_view title, at::TensorList inputs) {
  auto callbacks = at::getStepCallbacksUnlessEmpty(at::RecordScope::USER_SCOPE);
  if (!callbacks) return nullptr;
  const auto event = std::make_shared<at::RecordFunction>(*std::move(callbacks));
  event->_setAsync();
  const std::vector<c10::IValue> values(inputs.begin(), inputs.end());
  event->before("densecoll:" + std::string(title),
                c10::ArrayRef<const c10::IValue>(values.data(), values.size()));
  return at::wrapPropagateTLSState([event] { event->end(); });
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
