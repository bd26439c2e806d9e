#pragma once

#include <functional>
#include <vector>

#include "layout/view.h"

namespace densecoll {

// One of the tensors of a call.
struct Operand {
  const View* view;
  bool written;
  size_t index;  // The caller's own number for the operand.
};

using ComparePair = std::function<void(const Operand&, const Operand&)>;

// Calls compare(a, b) once for each pair of operands that may share a byte, and of which at least
// one is written. No pair that does share a byte is left out. The rows or the columns of a matrix
// are told apart in n log n time, and a square grid of its blocks in n^1.5 steps.
//
// Returns the number of steps, each of which places one operand or tests one pair of bounds.
int64_t for_each_suspect_pair(std::vector<Operand> operands, const ComparePair& compare);

}  // namespace densecoll
