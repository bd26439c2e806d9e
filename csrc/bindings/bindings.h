#pragma once

#include <pybind11/chrono.h>
#include <pybind11/stl.h>
#include <torch/csrc/utils/pybind.h>

#include "backend/python_exit.h"

namespace densecoll {

namespace py = pybind11;

struct CallingThread {
  CallingThread() { note_calling_thread(); }
};
using WithoutGil = py::call_guard<CallingThread, py::gil_scoped_release>;

void bind_backend(py::module_& module);
void bind_transports(py::module_& module);
void bind_collectives(py::module_& module);
void bind_monitor(py::module_& module);
void bind_kernels(py::module_& module);
void bind_cost_model(py::module_& module);

}  // namespace densecoll
