#include "transport/c10d/channel.h"

#include <ATen/ops/from_blob.h>

namespace densecoll {

at::Tensor Channel::wrap(const std::byte* data, int64_t count, at::ScalarType type) const {
  // Naming the device spares torch from asking the driver where the pointer is.
  return at::for_blob(const_cast<std::byte*>(data), {count})
      .options(at::TensorOptions(device_).dtype(type))
      .target_device(device_)
      .make_tensor();
}

Channel::Handle Channel::send(int peer, const std::byte* data, int64_t bytes, int tag) const {
  std::vector tensors{wrap(data, bytes)};
  return backend_->send(tensors, peer, tag);
}

Channel::Handle Channel::receive(int peer, std::byte* into, int64_t bytes, int tag) const {
  std::vector tensors{wrap(into, bytes)};
  return backend_->recv(tensors, peer, tag);
}

}  // namespace densecoll
