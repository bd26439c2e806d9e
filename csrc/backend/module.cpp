// collectives._C. It is private: python/collectives is the interface.

#include <pybind11/chrono.h>
#include <pybind11/stl.h>
#include <torch/csrc/utils/pybind.h>

#include "backend/backend.h"
#include "backend/tensors.h"
#include "kernels/cpu/cpu_kernels.h"
#include "layout/overlap.h"
#include "layout/plan.h"
#include "transport/c10d/gloo_transport.h"
#include "transport/mpi/mpi_transport.h"
#include "transport/shm/shm_transport.h"

namespace densecoll {
namespace {

namespace py = pybind11;
using WithoutGil = py::call_guard<py::gil_scoped_release>;

// MPI_Finalize may be called with the GIL, which a group's thread needs to drop its tensors.
void leave_all_groups() {
  std::optional<py::gil_scoped_release> unlocked;
  if (Py_IsInitialized() && PyGILState_Check()) unlocked.emplace();
  Group::close_all();
  mpi::await_departures();
}

void bind_mpi(py::module_& module) {
  using mpi::Runtime;
  py::class_<Runtime, std::unique_ptr<Runtime, py::nodelete>>(module, "Mpi")
      .def_static("load", &Runtime::load, py::return_value_policy::reference)
      .def_property_readonly("path", [](const Runtime& self) { return self.library().path; })
      .def_property_readonly("version", [](const Runtime& self) { return self.library().version; })
      .def_property_readonly("is_open_mpi",
                             [](const Runtime& self) { return self.library().open_mpi; })
      .def_property_readonly("initialized", &Runtime::initialized)
      .def_property_readonly("ours_to_finalize", &Runtime::ours_to_finalize)
      .def_property_readonly("rank", &Runtime::rank)
      .def_property_readonly("size", &Runtime::size)
      .def_property_readonly("threaded", &Runtime::threaded)
      .def(
          "start", [](Runtime& self, Timeout timeout) { self.start(timeout, leave_all_groups); },
          WithoutGil())
      .def("all_gather", &Runtime::all_gather, WithoutGil())
      .def(
          "transport",
          [](const Runtime& self, std::vector<int> world_ranks, int tag, bool threaded,
             int64_t workspace, Timeout timeout) {
            return mpi::make_transport(self, {std::move(world_ranks), tag, threaded}, workspace,
                                       timeout);
          },
          WithoutGil());
}

void bind_shm(py::module_& module) {
  using shm::FloorPlan, shm::Segment, shm::ShmTransport;
  py::enum_<shm::Reads>(module, "Reads")
      .value("off", shm::Reads::kNever)
      .value("auto", shm::Reads::kIfFaster)
      .value("on", shm::Reads::kAlways);
  py::class_<FloorPlan>(module, "FloorPlan").def(py::init<int, int64_t>());
  py::class_<Segment, std::shared_ptr<Segment>>(module, "Segment")
      .def(py::init([](const FloorPlan& plan) { return std::make_shared<Segment>(plan.bytes()); }))
      .def(py::init([](const FloorPlan& plan, int descriptor) {
        return std::make_shared<Segment>(descriptor, plan.bytes());
      }))
      .def_property_readonly("descriptor", &Segment::descriptor);
  py::class_<ShmTransport, Transport, std::shared_ptr<ShmTransport>>(module, "ShmTransport")
      .def(py::init<std::shared_ptr<Segment>, const FloorPlan&, int, int>())
      .def("connect", &ShmTransport::connect, WithoutGil());
}

void bind_backend(py::module_& module) {
  py::module_::import("torch.distributed");  // Registers c10d::Backend.
  py::class_<Transport, std::shared_ptr<Transport>>(module, "Transport")
      .def("synchronize", &Transport::synchronize, WithoutGil());
  module.def("gloo_transport", &make_gloo_transport, WithoutGil());
  py::class_<Backend, c10d::Backend, c10::intrusive_ptr<Backend>>(module, "Backend")
      .def(py::init([](std::shared_ptr<Transport> transport, Backend::Choice choice,
                       const std::string& isa, bool exact, Timeout timeout) {
        return c10::make_intrusive<Backend>(std::move(transport), std::move(choice),
                                            cpu_kernels(isa), exact, timeout);
      }))
      .def("cpu_route", [](const Backend& self) {
        const Traffic& traffic = self.traffic();
        return std::tuple(self.choice().first, self.choice().second, traffic.packed.get(),
                          traffic.passed_through.get(), traffic.staged.get());
      });
  module.def("close_all_groups", &Group::close_all, WithoutGil());
  module.def("stop_callbacks", &Group::stop_callbacks, WithoutGil());
}

// The kernels alone, for the benchmark and the tests.
void copy_packed(Direction direction, const at::Tensor& tensor, const at::Tensor& flat,
                 const std::string& isa) {
  const View view = view_of(tensor);
  const View packed = view_of(flat, tensor);
  TORCH_CHECK_VALUE(packed.contiguous() && packed.count() == view.count() &&
                        overlap(view, packed) == Overlap::kNo,
                    "densecoll: the packed side must be a separate contiguous tensor of ",
                    view.count(), " elements.");
  if (direction == Direction::kPack) {
    cpu_kernels(isa).pack(view, {0, view.count()}, packed.data());
  } else {
    cpu_kernels(isa).unpack(packed.data(), view, {0, view.count()});
  }
}

void reduce_packed(const Backend::Tensors& flats, const at::Tensor& output,
                   const c10d::ReduceOp& op, const std::string& isa) {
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
  const std::vector<double> factors(sources.size(), call.factor);
  cpu_kernels(isa).reduce(call.reduction(), {sources, factors, static_cast<int>(sources.size())},
                          to, {0, to.count()});
}

void bind_kernels(py::module_& module) {
  module.def("instruction_sets", &cpu_instruction_sets);
  module.def(
      "pack",
      [](const at::Tensor& tensor, const at::Tensor& flat, const std::string& isa) {
        copy_packed(Direction::kPack, tensor, flat, isa);
      },
      WithoutGil());
  module.def(
      "unpack",
      [](const at::Tensor& flat, const at::Tensor& tensor, const std::string& isa) {
        copy_packed(Direction::kUnpack, tensor, flat, isa);
      },
      WithoutGil());
  module.def("reduce", &reduce_packed, WithoutGil());
}

}  // namespace
}  // namespace densecoll

PYBIND11_MODULE(_C, module) {
  densecoll::bind_backend(module);
  densecoll::bind_mpi(module);
  densecoll::bind_shm(module);
  densecoll::bind_kernels(module);
}
