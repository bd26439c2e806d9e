#pragma once

#include <optional>
#include <vector>

#include "engine/call.h"

namespace densecoll {

// These check a call's operands and add them to it, or throw Refusal.

void set_root(Call& call, int64_t root, int size);
void set_reduction(Call& call, ReduceOp op, double factor);
void set_tensor(Call& call, View tensor, bool written);
// For an all_reduce whose input may lie elsewhere than its output.
void set_input_and_output(Call& call, View input, View output);
// Once the operands are set: has those of float32 travel in the call's dtype, which is a half type.
void set_float32_parts(Call& call, uint8_t parts);

// For all_gather and reduce_scatter, and on the root for gather and scatter.
void set_list(Call& call, View single, std::vector<View> list, int rank, int size);
void set_flat(Call& call, View single, const View& flat, int rank, int size);
// For gather and scatter on the other ranks.
void set_off_root(Call& call, View single, int size);
void set_all_to_all(Call& call, std::vector<View> outputs, std::vector<View> inputs, int rank,
                    int size);

// For a coalesced form. The parts have passed their own checks, and run in this order.
void set_parts(Call& call, std::vector<Call> parts);

}  // namespace densecoll
