#pragma once

#include <span>

#include "layout/view.h"

namespace densecoll {

// A chunk of a row-major wire order holds only a few rows of a wide matrix, so a rank that stores
// the matrix by columns uses only a few bytes of each cache line and page that the chunk touches.
// Cut into narrow panels that travel one after another, the matrix has chunks that are near to
// square, with long runs along both its rows and its columns.
//
// An order lists a view's dimensions from the outermost to the innermost. Both functions choose by
// the view's shape alone, and never by its strides or by the width of its own elements.

struct WireChunk {
  int64_t bytes;
  int width;  // Of an element on the wire.
};

// The bytes of the wire order `wire` that it takes to cover a useful run of memory that is stored
// in the order `stored`. Chunks that are shorter than the result use that memory badly.
int64_t reach_of_run(const View& view, std::span<const int> wire, std::span<const int> stored,
                     WireChunk chunk);

// The view in a wire order that suits memory stored in either order, given chunks of about that
// size. A panel is a run of `along`, and everything outside it follows `across`. The result is
// joined from the panels of full width and from a narrower last one, which may be empty.
View in_panels(const View& view, std::span<const int> along, std::span<const int> across,
               WireChunk chunk);

}  // namespace densecoll
