#pragma once

#include "layout/view.h"

namespace densecoll {

// Deciding overlap is NP-hard, so the search is bounded. Slices, steps and permutations of a tensor
// take a few steps; only contrived as_strided views end as kUndecided.
enum class Overlap { kNo, kYes, kUndecided };

// Whether the views share a byte. Views that interleave without touching do not.
Overlap overlap(const View& a, const View& b);

// Whether two elements of the view have the same address.
Overlap self_overlap(const View& view);

}  // namespace densecoll
