// Compiled once per instruction set, with DENSECOLL_LOOPS naming the table.

#include "kernels/cpu/loops.h"

#include "kernels/cpu/copy.h"
#include "kernels/cpu/vector_folds.h"

namespace densecoll::cpu {

const Loops DENSECOLL_LOOPS{copy, copy_run, stream_run, vector_fold, widening_fold, narrowing_fold};

}  // namespace densecoll::cpu
