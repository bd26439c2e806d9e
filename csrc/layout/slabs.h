#pragma once

#include "layout/view.h"

namespace densecoll {

// A dense view fills one run of memory, in some order of its dimensions. Its slabs are the smallest
// ranges of the wire order that would take up the same bytes if it were contiguous: the images, for
// channels-last. So each slab can be permuted between the two layouts by itself.
//
// Returns the elements in a slab, or 0 if the view has gaps. The view must not overlap itself.
inline int64_t slab_count(const View& view) {
  if (view.extent() != view.count() * view.width()) return 0;
  if (view.contiguous()) return 1;
  const Dim outer = view.fused().dims().front();
  return outer.size * outer.stride == view.extent() ? view.count() / outer.size : view.count();
}

}  // namespace densecoll
