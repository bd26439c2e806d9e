// What operators.py needs to put torch's operators in a stream's order.

#include <cstring>
#include <span>

#include "streams.h"

namespace mockgpu {

struct Touched {
  const void* data;
  size_t bytes, writes;
};
enum class Turn { kTaken, kCapturing, kHeld };

extern "C" {

// Waits until the stream has drained, so that the host can do an operator's work in its place.
Turn mockgpu_take_turn(int device, void* handle, const char* name, const Touched* touched,
                       size_t size) {
  Call call(name);
  Stream& stream = stream_on(device, handle);
  if (stream.capture) return Turn::kCapturing;
  if (is_behind_a_hold(stream.clock)) return Turn::kHeld;
  enqueue_action(stream, name, [=](Accesses& accesses) {
    for (const Touched& each : std::span(touched, size)) {
      accesses.touch(each.data, each.bytes, each.writes, name);
    }
  });
  await(call, stream.clock);
  return Turn::kTaken;
}

// Queues a fill of dense memory with one element, for which the host does not wait.
void mockgpu_fill(int device, void* handle, void* data, size_t bytes, const char* element,
                  size_t width) {
  const Call call("aten fill_");
  const auto fill = [=, element = std::string(element, width)](Accesses& accesses) {
    char* const to = accesses.touch(data, bytes, true, "aten fill_");
    if (!to) return;
    memcpy(to, element.data(), width);
    for (size_t done = width; done < bytes; done *= 2) {
      memcpy(to + done, to, std::min(done, bytes - done));
    }
  };
  enqueue_action(stream_on(device, handle), "aten fill_", fill);
}

}  // extern "C"
}  // namespace mockgpu
