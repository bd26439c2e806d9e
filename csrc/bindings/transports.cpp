#include <pybind11/functional.h>

#include "base/threads.h"
#include "bindings/bindings.h"
#include "engine/group.h"
#include "kernels/cpu/cpu_kernels.h"
#include "transport/cluster/cluster_connection.h"
#include "transport/gloo/descriptors.h"
#include "transport/gloo/gloo_connection.h"
#include "transport/mpi/departures.h"
#include "transport/mpi/mpi_connection.h"
#include "transport/mpi/shared_files.h"
#include "transport/shm/shm_connection.h"

namespace densecoll {
namespace {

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
      .def("abort", &Runtime::abort, WithoutGil())
      .def("watch", &Runtime::watch, WithoutGil())
      .def("finalize", &Runtime::finalize, WithoutGil())
      .def("all_gather", &Runtime::all_gather, WithoutGil())
      .def(
          "connect",
          [](const Runtime& self, mpi::Handle parent, std::vector<int> ranks, int tag,
             bool threaded, bool within_host, int64_t workspace, Timeout timeout) {
            return mpi::connect(self, {parent, std::move(ranks), tag, threaded, within_host},
                                workspace, timeout);
          },
          WithoutGil());
}

void bind_shm(py::module_& module) {
  using shm::SegmentLayout, shm::Segment, shm::ShmConnection;
  py::enum_<shm::Reads>(module, "Reads")
      .value("not_permitted", shm::Reads::kNotPermitted)
      .value("off", shm::Reads::kNever)
      .value("slower", shm::Reads::kSlower)
      .value("auto", shm::Reads::kIfFaster)
      .value("on", shm::Reads::kAlways);
  py::class_<SegmentLayout>(module, "SegmentLayout").def(py::init<int, int64_t, int>());
  py::class_<Segment, std::shared_ptr<Segment>>(module, "Segment")
      .def(py::init(
          [](const SegmentLayout& layout) { return std::make_shared<Segment>(layout.bytes()); }))
      .def(py::init([](const SegmentLayout& layout, int descriptor) {
        return std::make_shared<Segment>(descriptor, layout.bytes());
      }))
      .def_property_readonly("descriptor", &Segment::descriptor);
  py::class_<ShmConnection, HostConnection, std::shared_ptr<ShmConnection>>(module, "ShmConnection")
      .def(py::init<std::shared_ptr<Segment>, const SegmentLayout&, int, std::vector<int>>())
      .def(
          "connect",
          [](ShmConnection& self, shm::Reads wanted, const std::string& isa, Timeout timeout) {
            return self.connect(wanted, cpu_kernels(isa), timeout);
          },
          WithoutGil());
}

}  // namespace

void bind_transports(py::module_& module) {
  py::class_<HostConnection, std::shared_ptr<HostConnection>>(module, "Connection")
      .def_property_readonly("name",
                             [](const HostConnection& self) { return self.capabilities().name; })
      .def("synchronize", &HostConnection::synchronize, WithoutGil());
  py::register_exception<ThreadShortage>(module, "ThreadShortage", PyExc_RuntimeError);
  module.attr("THREAD_SHORTAGE") = ThreadShortage().what();
  py::class_<gloo::Endpoint>(module, "GlooEndpoint")
      .def(py::init<std::string, int, uint64_t, bool, int>());
  module.def("has_spare_descriptors", &gloo::has_spare_descriptors);
  module.def("connect_gloo", &gloo::connect, WithoutGil());
  module.def("abort_on_failure", &mpi::abort_on_failure);
  module.def("unlink_mpi_files", &mpi::unlink_all_files);
  bind_mpi(module);
  bind_shm(module);
  py::class_<Topology>(module, "Topology").def(py::init<std::vector<std::vector<int>>>());
  py::class_<ClusterConnection, HostConnection, std::shared_ptr<ClusterConnection>>(
      module, "ClusterConnection")
      .def(py::init<Topology, std::shared_ptr<shm::ShmConnection>, std::shared_ptr<HostConnection>,
                    int64_t>(),
           WithoutGil());
}

}  // namespace densecoll
