// collectives._C. It is private: python/collectives is the interface.

#include "backend/backend.h"
#include "backend/bindings.h"
#include "kernels/cpu/cpu_kernels.h"

namespace densecoll {
namespace {

// `choose` is Python's, and returns a GpuChoice.
Backend::Connect connecting_with(py::function choose) {
  const std::shared_ptr<py::function> held(new py::function(std::move(choose)), [](auto* function) {
    if (!Py_IsInitialized()) return;
    const py::gil_scoped_acquire gil;
    delete function;
  });
  return [held](c10::Device device, const Backend& backend) {
    Route::Setup setup = backend.cpu_route().setup();
    setup.device = device;
    c10::intrusive_ptr<c10d::Backend> nccl;
    bool device_pointers;
    int64_t workspace;
    {
      const py::gil_scoped_acquire gil;
      const py::object choice = (*held)(device);
      setup.transport = choice.attr("transport").cast<std::string>();
      setup.reason = choice.attr("reason").cast<std::string>();
      device_pointers = choice.attr("device_pointers").cast<bool>();
      workspace = choice.attr("workspace").cast<int64_t>();
      if (setup.transport == "nccl") nccl = choice.attr("nccl").cast<decltype(nccl)>();
    }
    if (nccl || (setup.transport == "mpi" && backend.second_group()))
      setup.group = backend.second_group();
    return nccl ? make_nccl_route(std::move(setup), std::move(nccl), workspace)
                : make_relay_route(std::move(setup), device_pointers, workspace);
  };
}

py::object describe(const Route* route) {
  if (!route) return py::none();
  const Traffic& traffic = route->traffic();
  return py::make_tuple(route->setup().transport, route->setup().reason, traffic.packed.get(),
                        traffic.passed_through.get(), traffic.staged.get());
}

void bind_backend(py::module_& module) {
  const auto create = [](const std::shared_ptr<Transport>& transport, std::string name,
                         std::string reason, const std::string& isa, bool exact, bool assume,
                         std::shared_ptr<Transport> second, py::function choose_gpu,
                         Timeout timeout) {
    const Rules rules{exact, assume ? Agreeing::kAssume : Agreeing::kAlways};
    Route::Setup setup{transport->rank(),        c10::kCPU, std::move(name), std::move(reason),
                       Group::create(transport), rules};
    return c10::make_intrusive<Backend>(
        transport->size(),
        make_host_route(std::move(setup), cpu_kernels(isa), transport->traffic()),
        second ? Group::create(std::move(second)) : nullptr, connecting_with(std::move(choose_gpu)),
        timeout);
  };
  py::class_<Backend, c10d::Backend, c10::intrusive_ptr<Backend>>(module, "Backend")
      .def(py::init(create), py::arg("transport"), py::arg("name"), py::arg("reason"),
           py::arg("isa"), py::arg("exact"), py::arg("assume"), py::arg("second"),
           py::arg("choose_gpu"), py::arg("timeout"))
      .def("cpu_route", [](const Backend& self) { return describe(&self.cpu_route()); })
      .def("gpu_route", [](const Backend& self) { return describe(self.gpu_route()); });
  module.def("has_kernels",
             [](c10::Device device) { return find_accelerator(device.type()) != nullptr; });
  module.def("add_accelerator", [](c10::Device device, const py::capsule& accelerator) {
    add_accelerator(device.type(), *accelerator.get_pointer<Accelerator>());
  });
  module.def("close_all_groups", &Group::close_all, WithoutGil());
  module.def("stop_callbacks", &Group::stop_callbacks, WithoutGil());
}

}  // namespace
}  // namespace densecoll

PYBIND11_MODULE(_C, module) {
  pybind11::module_::import("torch.distributed");  // Registers c10d::Backend.
  densecoll::bind_transports(module);
  densecoll::bind_backend(module);
  densecoll::bind_kernels(module);
}
