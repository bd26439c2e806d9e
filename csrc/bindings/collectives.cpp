// The collectives of the Python package.

#include <c10/core/impl/TorchDispatchModeTLS.h>
#include <torch/csrc/Dtype.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/autograd/python_variable.h>

#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "backend/backend.h"
#include "bindings/bindings.h"
#include "transport/c10d/torch_types.h"

namespace densecoll {
namespace {

ReduceOp op_named(std::string_view op) {
  for (const auto& [theirs, ours] : kReduceOps) {
    if (name(ours) == op) return ours;
  }
  throw std::invalid_argument(c10::str("densecoll: op is ", op, ", which is not a reduction."));
}

using Cut = std::optional<std::pair<int64_t, std::vector<int64_t>>>;

// A blocking call gives Python no work.
Backend::Handle run_along(Backend& backend, Operation operation, const at::Tensor& out,
                          const at::Tensor& x, bool async, Cut split, Cut concat,
                          std::string_view op, double factor, std::optional<at::ScalarType> half) {
  Along along{.operation = operation, .op = op_named(op), .factor = factor, .half = half};
  if (split) along.split = {split->first, std::move(split->second)};
  if (concat) along.concat = {concat->first, std::move(concat->second)};
  Backend::Handle work = backend.run_along(along, out, x, async);
  return async ? work : nullptr;
}

// Null unless the object is a dense tensor whose memory holds its values, and that needs no
// gradient.
const at::Tensor* plain_tensor(PyObject* object) {
  using enum c10::DispatchKey;
  constexpr c10::DispatchKeySet kUnusual{
      Python,        Conjugate,    Negative,         ZeroTensor,
      Functionalize, NestedTensor, FuncTorchBatched, FuncTorchGradWrapper,
      Quantized};
  if (!THPVariable_CheckExact(object)) return nullptr;
  const at::Tensor& tensor = THPVariable_Unpack(object);
  const bool is_plain = tensor.key_set().has(Dense) && !tensor.key_set().has_any(kUnusual) &&
                        !(tensor.requires_grad() && at::GradMode::is_enabled());
  return is_plain ? &tensor : nullptr;
}

// The members of torch's RedOpType are single objects. PREMUL_SUM needs a factor, and is left out.
std::optional<ReduceOp> plain_op(PyObject* object) {
  static std::vector<std::pair<PyObject*, ReduceOp>> known;  // Under the GIL.
  for (size_t i = known.size(); i + 1 < std::size(kReduceOps); ++i) {
    const ReduceOp op = kReduceOps[i].second;
    const py::object kinds = py::type::of<c10d::ReduceOp>();
    known.emplace_back(py::object(kinds.attr(std::string(name(op)).c_str())).release().ptr(), op);
  }
  const auto found = std::ranges::find(known, object, &std::pair<PyObject*, ReduceOp>::first);
  return found == known.end() ? std::nullopt : std::optional(found->second);
}

// directly(group, out, x, split_dim, concat_dim, op, dtype) makes the call and returns True, unless
// anything about it is unusual. pybind11's dispatch would be a tenth of a small call.
template <Operation kOperation>
PyObject* directly(PyObject*, PyObject* const* args, Py_ssize_t count) {
  HANDLE_TH_ERRORS
  TORCH_CHECK_TYPE(count == 7, "densecoll: a direct call takes 7 arguments.");
  const at::Tensor* const out = plain_tensor(args[1]);
  const at::Tensor* const x = plain_tensor(args[2]);
  const std::optional<ReduceOp> op = reduces(kOperation) ? plain_op(args[5]) : ReduceOp::kSum;
  static const auto* const group_type = py::detail::get_type_info(typeid(c10d::ProcessGroup));
  py::detail::type_caster_generic group(group_type);
  int overflow[2] = {};
  if (!out || !x || !op || !PyLong_CheckExact(args[3]) || !PyLong_CheckExact(args[4]) ||
      (args[6] != Py_None && !THPDtype_Check(args[6])) || !group.load(args[0], false) ||
      c10::impl::TorchDispatchModeTLS::any_modes_set()) {
    Py_RETURN_FALSE;
  }
  const DirectCall direct{kOperation,
                          *out,
                          *x,
                          PyLong_AsLongAndOverflow(args[3], &overflow[0]),
                          PyLong_AsLongAndOverflow(args[4], &overflow[1]),
                          *op,
                          args[6] == Py_None
                              ? std::nullopt
                              : std::optional(reinterpret_cast<THPDtype*>(args[6])->scalar_type)};
  c10::intrusive_ptr<c10d::Backend> backend;
  try {
    backend = static_cast<c10d::ProcessGroup*>(group.value)->getBackend(x->device().type());
  } catch (const c10::Error&) {  // The group has none for that device.
  }
  if (!backend || typeid(*backend) != typeid(Backend) || overflow[0] || overflow[1])
    Py_RETURN_FALSE;
  bool is_done;
  {
    const CallingThread calling;
    const py::gil_scoped_release released;
    is_done = static_cast<Backend&>(*backend).run_directly(direct);
  }
  if (is_done && !out->is_inference()) out->unsafeGetTensorImpl()->bump_version();
  return PyBool_FromLong(is_done);
  END_HANDLE_TH_ERRORS
}

template <Operation kOperation>
PyMethodDef direct_method(const char* name) {
  return {name, reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(directly<kOperation>)),
          METH_FASTCALL, nullptr};
}

}  // namespace

void bind_collectives(py::module_& module) {
  module.def("run_along", &run_along, py::arg(), py::arg(), py::arg(), py::arg(), py::arg(),
             py::arg("split") = py::none(), py::arg("concat") = py::none(), py::arg("op") = "SUM",
             py::arg("factor") = 1.0, py::arg("half") = py::none(), WithoutGil());
  static PyMethodDef methods[] = {
      direct_method<Operation::kAllGather>("all_gather_directly"),
      direct_method<Operation::kReduceScatter>("reduce_scatter_directly"),
      direct_method<Operation::kAllReduce>("all_reduce_directly"),
      direct_method<Operation::kAllToAll>("all_to_all_directly"),
      {}};
  if (PyModule_AddFunctions(module.ptr(), methods) != 0) throw py::error_already_set();
}

}  // namespace densecoll
