#include "backend/packing.h"

#include <c10/core/DeviceGuard.h>

#include "backend/tensors.h"
#include "backend/threaded_kernels.h"
#include "device/gpu.h"
#include "kernels/cpu/cpu_kernels.h"
#include "layout/overlap.h"
#include "layout/plan.h"

namespace densecoll {
namespace {

// A GPU's kernels go on its current stream.
void with_kernels(c10::Device device, const std::string& isa, int cores, auto use) {
  if (device.is_cpu()) return use(threaded_kernels(cpu_kernels(isa), cores));
  const c10::DeviceGuard guard(device);
  use(*current_kernels(device));
}

void copy_packed(Direction direction, const at::Tensor& tensor, const at::Tensor& flat,
                 const std::string& isa, int cores) {
  View view, packed;
  try {
    view = view_of(tensor);
    packed = view_of(flat, tensor);
    Call unused;
    set_tensor(unused, view, /*written=*/direction == Direction::kUnpack);
  } catch (const Refusal& refusal) {
    throw std::invalid_argument(std::string("densecoll: this call ") + refusal.what());
  }
  if (!packed.contiguous() || packed.count() != view.count()) {
    throw std::invalid_argument(c10::str(
        "densecoll: the packed side must be a contiguous tensor of ", view.count(), " elements."));
  }
  if (overlap(view, packed) != Overlap::kNo) {
    throw std::invalid_argument("densecoll: out overlaps the tensor that is copied to it.");
  }
  with_kernels(tensor.device(), isa, cores, [&](const Kernels& kernels) {
    if (direction == Direction::kPack) return kernels.pack(view, {0, view.count()}, packed.data());
    kernels.unpack(packed.data(), view, {0, view.count()});
  });
}

}  // namespace

void pack_tensor(const at::Tensor& tensor, const at::Tensor& flat, const std::string& isa,
                 int cores) {
  copy_packed(Direction::kPack, tensor, flat, isa, cores);
}

void unpack_tensor(const at::Tensor& flat, const at::Tensor& tensor, const std::string& isa,
                   int cores) {
  copy_packed(Direction::kUnpack, tensor, flat, isa, cores);
}

void reduce_packed(const std::vector<at::Tensor>& flats, const at::Tensor& output,
                   const c10d::ReduceOp& op, const std::string& isa, int cores) {
  Call call;
  call.dtype = dtype_of(output);
  set_reduction(call, op);
  const View to = view_of(output);
  TORCH_CHECK_VALUE(!flats.empty(), "densecoll: a reduction needs a source.");
  std::vector<const std::byte*> sources;
  for (const View& source : views_of(flats, output)) {
    TORCH_CHECK_VALUE(source.contiguous() && source.count() == to.count(),
                      "densecoll: each source must be contiguous, with ", to.count(), " elements.");
    sources.push_back(source.data());
  }
  const std::vector<double> factors(sources.size(),
                                    call.op == ReduceOp::kPremulSum ? premul_factor(op) : 1);
  with_kernels(output.device(), isa, cores, [&](const Kernels& kernels) {
    kernels.reduce(call.reduction(), {sources, factors, static_cast<int>(sources.size())}, to,
                   {0, to.count()});
  });
}

}  // namespace densecoll
