// lazy_device: a GPU and an NCCL for the tests. tests/support/device.py sets it up.

#include <pybind11/stl.h>
#include <torch/csrc/utils/pybind.h>

#include "device/accelerator.h"
#include "kernels/cpu/cpu_kernels.h"
#include "strict_nccl.h"

namespace lazy {
namespace {

using namespace densecoll;
namespace py = pybind11;

std::atomic<int64_t> launches{0};

// The CPU's kernels, queued. The CUDA kernels are compared with those in tests/native.
class QueuedKernels final : public Kernels {
 public:
  explicit QueuedKernels(c10::Stream stream) : stream_(stream) {}

  void pack(const View& from, Range range, std::byte* to) const override {
    pack_all({{{&from, range, to}}});
  }
  void unpack(const std::byte* from, const View& to, Range range) const override {
    unpack_all({{{&to, range, const_cast<std::byte*>(from)}}});
  }
  void pack_all(std::span<const Piece> pieces) const override { copy(pieces, &Kernels::pack_all); }
  void unpack_all(std::span<const Piece> pieces) const override {
    copy(pieces, &Kernels::unpack_all);
  }

  void reduce(Reduction reduction, const Sources& sources, const View& to,
              Range range) const override {
    if (range.empty()) return;
    for (const std::byte* source : sources.data) check(to, range, source);
    launch([=, data = std::vector(sources.data.begin(), sources.data.end()),
            factors = std::vector(sources.factors.begin(), sources.factors.end()),
            divisor = sources.divisor] {
      real().reduce(reduction, {data, factors, divisor}, to, range);
    });
  }

 private:
  static const Kernels& real() { return cpu_kernels("portable"); }

  static void check(const View& view, Range range, const std::byte* packed) {
    Machine::get().check_reachable(view.data(), view.extent());
    Machine::get().check_reachable(packed, range.size() * view.width());
  }

  void copy(std::span<const Piece> pieces,
            void (Kernels::*how)(std::span<const Piece>) const) const {
    std::vector<std::pair<View, Piece>> copies;
    for (const Piece& piece : pieces) {
      if (piece.range.empty()) continue;
      check(*piece.view, piece.range, piece.packed);
      copies.emplace_back(*piece.view, piece);
    }
    if (copies.empty()) return;
    launch([=] {
      for (const auto& [view, piece] : copies)
        (real().*how)({{{&view, piece.range, piece.packed}}});
    });
  }

  void launch(Work work) const {
    TORCH_CHECK(current_device == stream_.device_index(), "launched from another device");
    ++launches;
    Machine::get().enqueue(stream_.id(), std::move(work));
  }

  const c10::Stream stream_;
};

struct LazyAccelerator final : Accelerator {
  std::unique_ptr<Kernels> kernels(c10::Stream stream) const override {
    return std::make_unique<QueuedKernels>(stream);
  }
  bool is_capturing(c10::Stream stream) const override {
    return Machine::get().is_capturing(stream.id());
  }
  c10::DataPtr allocate_pinned(int64_t bytes) const override { return allocate(bytes, true); }
  bool prevents(Hazard hazard) const override { return static_cast<int>(hazard) != ignored; }

  std::atomic<int> ignored{-1};
};

struct Graph {
  std::vector<Work> work;
};

}  // namespace
}  // namespace lazy

PYBIND11_MODULE(lazy_device, module) {
  using namespace lazy;
  static auto* const accelerator = new LazyAccelerator;
  const auto stream = [] { return current_streams[current_device]; };
  module.attr("accelerator") = py::capsule(static_cast<Accelerator*>(accelerator));
  module.def("ignore", [](int hazard) { accelerator->ignored = hazard; });
  module.def("hold", [=] { Machine::get().hold(stream()); });
  module.def("release_holds", [] { Machine::get().release_holds(); });
  module.def("take_peak", [] { return Machine::get().take_peak(); });
  module.def("take_launches", [] { return launches.exchange(0); });
  module.def("take_strays", [] { return strays.exchange(0); });
  module.def("set_full", [](bool full) { out_of_memory = full; });
  module.def("begin_capture", [=] { Machine::get().begin_capture(stream()); });
  module.def("end_capture", [=] { return Graph{Machine::get().end_capture(stream())}; });
  py::class_<Graph>(module, "Graph").def("replay", [=](const Graph& graph) {
    for (const Work& work : graph.work) Machine::get().enqueue(stream(), work);
  });
  py::class_<StrictNccl, c10d::Backend, c10::intrusive_ptr<StrictNccl>>(module, "StrictNccl")
      .def(py::init<c10::intrusive_ptr<c10d::Backend>, c10::Device>())
      .def("take_calls", [](StrictNccl& self) { return std::exchange(self.calls, {}); });
}
