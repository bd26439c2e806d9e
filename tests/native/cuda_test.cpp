// The CUDA kernels' geometry and programs, run on the host. This needs no GPU and no toolkit.

#include "cuda_cases.h"

int main() {
  densecoll::test::check_copies();
  densecoll::test::check_reductions();
  densecoll::test::check_costs();
  std::printf("all cases passed\n");
}
