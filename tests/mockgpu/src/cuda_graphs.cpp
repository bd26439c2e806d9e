// Captures and graphs. A replay runs the operations one after another, in their capture's order.

#include "runtime.h"

namespace mockgpu {
namespace {

// Its address also tells the threads apart.
thread_local cudaStreamCaptureMode thread_mode = cudaStreamCaptureModeGlobal;
auto& captures = *new std::vector<std::shared_ptr<Capture>>;

cudaStreamCaptureStatus status_of(const Capture* capture) {
  if (!capture) return cudaStreamCaptureStatusNone;
  return capture->invalid ? cudaStreamCaptureStatusInvalidated : cudaStreamCaptureStatusActive;
}

}  // namespace

cudaError_t invalidate(Capture& capture) {
  capture.invalid = true;
  return fail(cudaErrorStreamCaptureUnsupported);
}

bool breaks_a_capture() {
  if (thread_mode == cudaStreamCaptureModeRelaxed) return false;
  for (const auto& capture : captures) {
    const bool is_own =
        capture->thread == &thread_mode && capture->mode != cudaStreamCaptureModeRelaxed;
    const bool is_global =
        capture->mode == cudaStreamCaptureModeGlobal && thread_mode == cudaStreamCaptureModeGlobal;
    if (!is_own && !is_global) continue;
    invalidate(*capture);
    return true;
  }
  return false;
}

Capture* any_capture() {
  return captures.empty() ? nullptr : captures[0].get();
}

extern "C" {

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  const Call call;
  current_device();
  std::swap(*mode, thread_mode);
  return cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t handle, cudaStreamCaptureMode mode) {
  const Call call;
  static uint64_t last_id = 0;
  Stream& stream = stream_of(handle);
  if (stream.capture || address_of(handle) < 2) return fail(cudaErrorStreamCaptureUnsupported);
  stream.capture = std::make_shared<Capture>(Capture{++last_id, mode, &thread_mode, {&stream}});
  captures.push_back(stream.capture);
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t handle, cudaGraph_t* graph) {
  const Call call;
  const std::shared_ptr<Capture> capture = stream_of(handle).capture;
  if (!capture) return fail(cudaErrorIllegalState);
  const Clock origin = capture->streams[0]->captured;
  bool joined = true;
  for (Stream* stream : capture->streams) {
    joined &= origin.covers(std::exchange(stream->captured, {}));
    stream->capture = nullptr;
  }
  capture->ended = true;
  std::erase(captures, capture);
  *graph = nullptr;
  if (capture->invalid) return fail(cudaErrorStreamCaptureInvalidated);
  if (!joined) return fail(cudaErrorStreamCaptureUnjoined);
  *graph = reinterpret_cast<cudaGraph_t>(capture->graph);
  return cudaSuccess;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status,
                                     unsigned long long* id, cudaGraph_t* graph,
                                     const cudaGraphNode_t**,
#if CUDART_VERSION >= 13000
                                     const cudaGraphEdgeData**,
#endif
                                     size_t* dependencies) {
  const Call call;
  const Capture* const capture = stream_of(stream).capture.get();
  *status = status_of(capture);
  if (capture && id) *id = capture->id;
  if (capture && graph) *graph = reinterpret_cast<cudaGraph_t>(capture->graph);
  if (dependencies) *dependencies = 0;
  return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  const Call call;
  *status = status_of(stream_of(stream).capture.get());
  return cudaSuccess;
}

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t*, size_t* nodes) {
  const Call call;
  *nodes = reinterpret_cast<Graph*>(graph)->nodes.size();
  return cudaSuccess;
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* made, cudaGraph_t graph,
                                          unsigned long long) {
  const Call call;
  *made = reinterpret_cast<cudaGraphExec_t>(graph);
  return cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t graph, cudaStream_t stream) {
  const Call call;
  for (const auto& [name, start] : reinterpret_cast<Graph*>(graph)->nodes) {
    enqueue(stream_of(stream), name, start);
  }
  return cudaSuccess;
}

// Graphs, and so the objects that they own, are never destroyed.

cudaError_t cudaUserObjectCreate(cudaUserObject_t* object, void*, cudaHostFn_t, unsigned,
                                 unsigned) {
  *object = nullptr;
  return cudaSuccess;
}

cudaError_t cudaGraphRetainUserObject(cudaGraph_t, cudaUserObject_t, unsigned, unsigned) {
  return cudaSuccess;
}

cudaError_t cudaGraphDestroy(cudaGraph_t) {
  return cudaSuccess;
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t) {
  return cudaSuccess;
}

}  // extern "C"
}  // namespace mockgpu
