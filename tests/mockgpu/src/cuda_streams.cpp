// The runtime's streams and events. No stream waits for the default one, as none of torch's does.

#include "runtime.h"

namespace mockgpu {
namespace {

struct Event {
  Event(int device, bool is_timed) : device(device), is_timed(is_timed) {}

  const int device;
  const bool is_timed;
  Clock clock;
  std::shared_ptr<Capture> capture;  // In which it was last recorded.
  std::shared_ptr<Time> time;
  int polls = 0;
};

Event& event_of(cudaEvent_t handle) {
  return *reinterpret_cast<Event*>(handle);
}

// The error, if the host may not ask about this stream or event now.
cudaError_t check_host_access(const Stream& stream) {
  if (stream.capture) return invalidate(*stream.capture);
  return breaks_a_capture() ? cudaErrorStreamCaptureUnsupported : cudaSuccess;
}

cudaError_t check_host_access(const Event& event) {
  if (!event.capture) return breaks_a_capture() ? cudaErrorStreamCaptureUnsupported : cudaSuccess;
  invalidate(*event.capture);
  return fail(cudaErrorCapturedEvent);
}

}  // namespace

extern "C" {

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int priority) {
  const Call call;
  *stream = reinterpret_cast<cudaStream_t>(new Stream(current_device(), priority));
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned flags) {
  return cudaStreamCreateWithPriority(stream, flags, 0);
}

// The stream is kept, since its operations may not have run.
cudaError_t cudaStreamDestroy(cudaStream_t) {
  const Call call;
  return cudaSuccess;
}

cudaError_t cudaStreamGetPriority(cudaStream_t stream, int* priority) {
  const Call call;
  *priority = stream_of(stream).priority;
  return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t handle) {
  Call call;
  const Stream& stream = stream_of(handle);
  if (const cudaError_t error = check_host_access(stream)) return error;
  synchronize(call, stream.clock);
  return cudaSuccess;
}

cudaError_t cudaStreamQuery(cudaStream_t handle) {
  const Call call;
  Stream& stream = stream_of(handle);
  if (const cudaError_t error = check_host_access(stream)) return error;
  return query(stream.clock, stream.polls) ? cudaSuccess : cudaErrorNotReady;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream_handle, cudaEvent_t handle, unsigned) {
  const Call call;
  if (machine().ignored == __func__) return cudaSuccess;
  const Event& event = event_of(handle);
  Stream& stream = stream_of(stream_handle);
  if (event.capture && event.capture->ended) return fail(cudaErrorInvalidValue);
  if (stream.capture && stream.capture != event.capture) {
    if (event.clock.empty()) return cudaSuccess;
    invalidate(*stream.capture);
    return fail(cudaErrorStreamCaptureIsolation);
  }
  if (event.capture && !stream.capture) {
    stream.capture = event.capture;
    stream.capture->streams.push_back(&stream);
  }
  stream.position().merge(event.clock);
  return cudaSuccess;
}

// As in CUDA, the function must make no CUDA call.
cudaError_t cudaLaunchHostFunc(cudaStream_t stream, cudaHostFn_t function, void* argument) {
  const Call call;
  enqueue_action(stream_of(stream), "host function", [=](Accesses&) { function(argument); });
  return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned flags) {
  const Call call;
  const bool is_timed = !(flags & cudaEventDisableTiming);
  *event = reinterpret_cast<cudaEvent_t>(new Event(current_device(), is_timed));
  return cudaSuccess;
}

cudaError_t cudaEventCreate(cudaEvent_t* event) {
  return cudaEventCreateWithFlags(event, 0);
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  const Call call;
  current_device();
  delete &event_of(event);
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t handle, cudaStream_t stream_handle) {
  const Call call;
  Event& event = event_of(handle);
  Stream& stream = stream_of(stream_handle);
  if (event.device != stream.device) return fail(cudaErrorInvalidResourceHandle);
  if (event.is_timed) {
    event.time = std::make_shared<Time>();
    enqueue_action(stream, "event", [time = event.time](Accesses&) { *time = now(); });
  }
  event.capture = stream.capture;
  event.clock = stream.position();
  event.polls = 0;
  return cudaSuccess;
}

// An external record is a node of the graph, and leaves the event as it is.
cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned flags) {
  if (flags != cudaEventRecordExternal) return cudaEventRecord(event, stream);
  const Call call("cudaEventRecordExternal");
  enqueue_action(stream_of(stream), "event", [](Accesses&) {});
  return cudaSuccess;
}

cudaError_t cudaEventQuery(cudaEvent_t handle) {
  const Call call;
  if (machine().ignored == __func__) return cudaSuccess;
  Event& event = event_of(handle);
  if (const cudaError_t error = check_host_access(event)) return error;
  return query(event.clock, event.polls) ? cudaSuccess : cudaErrorNotReady;
}

cudaError_t cudaEventSynchronize(cudaEvent_t handle) {
  Call call;
  const Event& event = event_of(handle);
  if (const cudaError_t error = check_host_access(event)) return error;
  synchronize(call, event.clock);
  return cudaSuccess;
}

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t from, cudaEvent_t to) {
  const Call call;
  Event &first = event_of(from), &second = event_of(to);
  if (!first.time || !second.time) return fail(cudaErrorInvalidResourceHandle);
  if (!query(first.clock, first.polls) || !query(second.clock, second.polls)) {
    return fail(cudaErrorNotReady);
  }
  *milliseconds = std::chrono::duration<float, std::milli>(*second.time - *first.time).count();
  return cudaSuccess;
}

}  // extern "C"
}  // namespace mockgpu
