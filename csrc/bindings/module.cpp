// collectives._C. It is private: python/collectives is the interface.

#include "backend/ctrl_c.h"
#include "bindings/bindings.h"

PYBIND11_MODULE(_C, module) {
  pybind11::module_::import("torch.distributed");  // Registers c10d::Backend.
  densecoll::bind_transports(module);
  densecoll::bind_monitor(module);
  densecoll::bind_backend(module);
  densecoll::bind_collectives(module);
  densecoll::bind_kernels(module);
  densecoll::bind_cost_model(module);
  densecoll::listen_for_ctrl_c();
}
