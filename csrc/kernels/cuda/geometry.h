#pragma once

#include "kernels/cuda/table_writer.h"
#include "layout/plan.h"

namespace densecoll::cuda {

// What the program of a reduction can do. A copy's can do everything.
struct Folding {
  int element;   // Bytes. This word is used whatever the alignment.
  bool vectors;  // Whether it has 16-byte words too.
  bool tiles;
  Address first_source;  // The others are aligned as this one is, if `vectors`.
};

// Turns a plan into boxes: picks their kinds, their words and their blocks.
void add_copy(TableWriter& table, const Plan& plan, Address from, Address to);
void add_reduction(TableWriter& table, const Plan& plan, const Folding& folding, int64_t offset,
                   Address to);

}  // namespace densecoll::cuda
