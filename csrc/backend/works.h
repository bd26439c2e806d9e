#pragma once

#include <vector>

#include "backend/route.h"

namespace densecoll {

// One handle for several calls. Its result is all of theirs, and its error the first of theirs.
Route::Handle combine(int rank, std::vector<Route::Handle> works);

}  // namespace densecoll
