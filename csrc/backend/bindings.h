#pragma once

#include <pybind11/chrono.h>
#include <pybind11/stl.h>
#include <torch/csrc/utils/pybind.h>

namespace densecoll {

namespace py = pybind11;
using WithoutGil = py::call_guard<py::gil_scoped_release>;

void bind_backend(py::module_& module);
void bind_transports(py::module_& module);
// The kernels alone, for collectives.pack, the benchmark and the tests.
void bind_kernels(py::module_& module);

}  // namespace densecoll
