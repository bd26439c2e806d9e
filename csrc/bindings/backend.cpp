#include "backend/backend.h"
#include "bindings/bindings.h"
#include "kernels/cpu/cpu_kernels.h"

namespace densecoll {
namespace {

// Holds a Python object so that any thread may drop it, with or without the GIL.
std::shared_ptr<py::object> held(py::object object) {
  return {new py::object(std::move(object)), [](py::object* dropped) {
            if (!Py_IsInitialized()) return;
            const py::gil_scoped_acquire gil;
            delete dropped;
          }};
}

// Calls a method of a Python object from any thread, and converts its result with the GIL held.
template <class Result>
auto method_of(std::shared_ptr<py::object> object, const char* name,
               Result (*convert)(py::object)) {
  return [=](const auto&... arguments) {
    const py::gil_scoped_acquire gil;
    return convert(object->attr(name)(arguments...));
  };
}

c10::intrusive_ptr<c10d::Backend> as_backend(py::object backend) {
  return backend.is_none() ? nullptr : backend.cast<c10::intrusive_ptr<c10d::Backend>>();
}

// From a _gpu.Choice.
Backend::GpuChoice as_choice(py::object choice) {
  return {choice.attr("device").cast<c10::Device>(),
          choice.attr("transport").cast<std::string>(),
          choice.attr("reason").cast<std::string>(),
          choice.attr("workspace").cast<int64_t>(),
          choice.attr("device_pointers").cast<bool>(),
          as_backend(choice.attr("nccl")),
          choice.attr("has_pair_communicators").cast<bool>()};
}

std::optional<Backend::GpuOffer> as_offer(py::object offer) {
  if (offer.is_none()) return std::nullopt;
  return Backend::GpuOffer{offer[py::int_(0)].cast<c10::Device>(),
                           offer[py::int_(1)].cast<uint64_t>()};
}

// Where a group has several backends, torch may pass this one another's options.
auto splitting_with(py::function split) {
  return [split = held(std::move(split))](const c10::intrusive_ptr<c10d::Store>& store,
                                          const std::vector<int>& ranks,
                                          const c10::intrusive_ptr<Backend::Options>& options) {
    const py::gil_scoped_acquire gil;
    py::object settings = py::cast(options);
    if (const auto* const ours = dynamic_cast<const BackendOptions*>(options.get())) {
      settings = ours->settings ? *static_cast<py::object*>(ours->settings.get()) : py::none();
    }
    const auto made = (*split)(store, ranks, options->group_name, options->timeout, settings);
    return made.is_none() ? nullptr : made.cast<c10::intrusive_ptr<c10d::Backend>>();
  };
}

// `gpu` is a _gpu.Chooser.
Backend::Hooks hooks_of(py::object gpu, py::function split) {
  const std::shared_ptr<py::object> chooser = held(std::move(gpu));
  return {.choose_gpu = [choose = method_of(chooser, "choose", as_choice)](
                            auto device,
                            const auto& who) { return choose(device, who.peers, who.batch); },
          .confirm = method_of(
              chooser, "confirm", +[](py::object) {}),
          .connect_checks = method_of(
              chooser, "connect_checks",
              +[](py::object made) { return made.cast<std::shared_ptr<HostConnection>>(); }),
          .offer_gpu = method_of(chooser, "offer", as_offer),
          .batch_is_waiting = method_of(
              chooser, "batch_is_waiting", +[](py::object is) { return is.cast<bool>(); }),
          .unconnected_nccl = method_of(chooser, "unconnected_nccl", as_backend),
          .extend_timeout =
              [](const auto& nccl, Timeout extension) {
                const py::gil_scoped_acquire gil;
                py::cast(nccl).attr("_add_ephemeral_timeout")(extension);
              },
          .split = splitting_with(std::move(split))};
}

// What only some of torch's NCCL classes have. _group_start and the time estimates are left out,
// since NCCL would then run after our kernels have unpacked.
py::object attribute_of_nccl(const Backend& self, const std::string& name) {
  constexpr std::string_view kNames[] = {"comm_ptr",         "_comm_ptr", "_is_initialized",
                                         "comm_split_count", "uid",       "_set_enable_nan_check"};
  if (std::ranges::find(kNames, name) == std::end(kNames)) {
    throw py::attribute_error("densecoll's backend has no attribute '" + name + "'");
  }
  const auto nccl = self.find_nccl();
  if (!nccl) throw py::attribute_error(self.lacks_nccl(name));
  return py::cast(nccl).attr(name.c_str());
}

// For a method that only torch's NCCL classes have.
auto forwarding_to_nccl(const char* method) {
  return [method](const Backend& self, const py::args& arguments, const py::kwargs& keywords) {
    return py::cast(self.nccl_for(method)).attr(method)(*arguments, **keywords);
  };
}

py::object describe(const Route* route) {
  if (!route) return py::none();
  const auto total = [&](Traffic::Counter Traffic::* counter) {
    return (route->traffic().*counter).get() + (route->message_traffic().*counter).get();
  };
  return py::make_tuple(route->setup().transport, route->setup().reason, total(&Traffic::packed),
                        total(&Traffic::passed_through), total(&Traffic::staged));
}

void bind_options(py::module_& module) {
  const auto copy = [](const BackendOptions& self) {
    return c10::make_intrusive<BackendOptions>(self);
  };
  py::class_<BackendOptions, Backend::Options, c10::intrusive_ptr<BackendOptions>>(module,
                                                                                   "BackendOptions")
      .def("__copy__", copy)
      .def("__deepcopy__",
           [copy](const BackendOptions& self, const py::dict&) { return copy(self); });
  // split_group and DeviceMesh take options only of torch's C++ class, which collectives.Options is
  // not. py::implicitly_convertible could only convert it to the base class.
  py::detail::get_type_info(typeid(Backend::Options))
      ->implicit_conversions.push_back([](PyObject* source, PyTypeObject*) -> PyObject* {
        const py::object ours = py::module_::import("collectives").attr("Options");
        if (!py::isinstance(source, ours)) return nullptr;
        const auto settings = held(py::reinterpret_borrow<py::object>(source));
        return py::cast(c10::make_intrusive<BackendOptions>(settings, kBackendDefaultTimeout))
            .release()
            .ptr();
      });
}

}  // namespace

void bind_backend(py::module_& module) {
  bind_options(module);
  py::enum_<Operation>(module, "Operation")
      .value("all_gather", Operation::kAllGather)
      .value("reduce_scatter", Operation::kReduceScatter)
      .value("all_reduce", Operation::kAllReduce)
      .value("broadcast", Operation::kBroadcast)
      .value("reduce", Operation::kReduce)
      .value("all_to_all", Operation::kAllToAll);
  py::enum_<Reducing>(module, "Reducing")
      .value("auto", Reducing::kAuto)
      .value("exact", Reducing::kExact)
      .value("native", Reducing::kNative);
  py::enum_<Backend::BarrierGpu>(module, "BarrierGpu")
      .value("never", Backend::BarrierGpu::kNever)
      .value("if_in_use", Backend::BarrierGpu::kIfInUse)
      .value("always", Backend::BarrierGpu::kAlways);
  const auto create = [](std::shared_ptr<GroupLabel> label,
                         std::shared_ptr<HostConnection> connection, std::string reason,
                         std::vector<std::vector<int>> hosts,
                         std::shared_ptr<HostConnection> second, const std::string& isa, int cores,
                         Reducing reducing, bool assume, bool logged, bool may_use_nccl,
                         Backend::BarrierGpu barrier_gpu, bool checks_calls, Timeout timeout,
                         py::object gpu, py::function split) {
    const auto logged_as = logged ? std::optional(label->global_rank()) : std::nullopt;
    return c10::make_intrusive<Backend>(Backend::Setup{
        std::move(label), std::move(connection), std::move(reason), std::move(hosts),
        std::move(second), cpu_kernels(isa), cores,
        Rules{reducing, assume ? Agreeing::kAssume : Agreeing::kAlways, logged_as}, may_use_nccl,
        barrier_gpu, checks_calls, timeout, hooks_of(std::move(gpu), std::move(split))});
  };
  // The destructor joins NCCL's watchdog, which takes the GIL to print a failed call's stack.
  py::class_<Backend, c10d::Backend, c10::intrusive_ptr<Backend>>(
      module, "Backend", py::release_gil_before_calling_cpp_dtor())
      .def(py::init(create), py::arg("label"), py::arg("connection"), py::arg("reason"),
           py::arg("hosts"), py::arg("second"), py::arg("isa"), py::arg("cores"),
           py::arg("reducing"), py::arg("assume"), py::arg("logged"), py::arg("may_use_nccl"),
           py::arg("barrier_gpu"), py::arg("checks_calls"), py::arg("timeout"), py::arg("gpu"),
           py::arg("split"))
      .def_property_readonly("options", &Backend::getBackendOptions)
      // torch calls it on the ranks outside a new group, which have no part in making that.
      .def("perform_nocolor_split", [](const Backend&, const py::object&) {})
      .def(
          "announce_refusal",
          [](Backend& self, Operation operation, c10::Device device) {
            self.announce_refusal(operation, device);
          },
          WithoutGil())
      .def("get_error", &Backend::getError, WithoutGil())
      .def("register_mem_pool", forwarding_to_nccl("register_mem_pool"))
      .def("deregister_mem_pool", forwarding_to_nccl("deregister_mem_pool"))
      .def("suspend", forwarding_to_nccl("suspend"))
      .def("resume", forwarding_to_nccl("resume"))
      .def("memory_stats", forwarding_to_nccl("memory_stats"))
      .def("_set_default_timeout", &Backend::setTimeout, py::arg("timeout"), WithoutGil())
      .def("_add_ephemeral_timeout", &Backend::addEphemeralTimeout, py::arg("timeout"),
           WithoutGil())
      .def("__getattr__", &attribute_of_nccl)
      .def("connect", &Backend::connect, py::arg(), py::arg("is_guess"), WithoutGil())
      .def("fate", &Backend::fate, WithoutGil())
      .def("watch", &Backend::watch)
      .def("hosts", &Backend::hosts)
      .def("sent_to_other_hosts",
           [](const Backend& self) {
             const LinkTraffic* const sent = self.sent_to_other_hosts();
             return sent ? std::optional(std::pair(sent->messages.get(), sent->bytes.get()))
                         : std::nullopt;
           })
      .def("cpu_route", [](const Backend& self) { return describe(&self.cpu_route()); })
      .def("gpu_route", [](const Backend& self) { return describe(self.gpu_route()); });
  module.def("has_kernels", &has_kernels);
  module.def("close_all_groups", &Group::close_all, WithoutGil());
  module.def("exit_if_calls_differed", &CallChecker::exit_if_unraised);
  module.def("leave_python", &leave_python, WithoutGil());
}

}  // namespace densecoll
