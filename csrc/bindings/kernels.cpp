#include "backend/packing.h"
#include "bindings/bindings.h"
#include "kernels/cpu/cpu_kernels.h"
#include "kernels/cuda/cuda_kernels.h"

namespace densecoll {

void bind_kernels(py::module_& module) {
  module.def("instruction_sets", &cpu_instruction_sets);
  module.def("cuda_launches", &cuda_launches);
  module.def("pack", &pack_tensor, py::arg(), py::arg(), py::arg(), py::arg("cores") = 1,
             WithoutGil());
  module.def("unpack", &unpack_tensor, py::arg(), py::arg(), py::arg(), py::arg("cores") = 1,
             WithoutGil());
  module.def("reduce", &reduce_packed, py::arg(), py::arg(), py::arg(), py::arg(),
             py::arg("cores") = 1, WithoutGil());
}

}  // namespace densecoll
