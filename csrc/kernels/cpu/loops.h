#pragma once

#include "kernels/kernels.h"
#include "layout/plan.h"

namespace densecoll::cpu {

// An output this large will not stay in the cache, even if it is written a chunk at a time.
inline constexpr int64_t kUncachedBytes = 16 << 20;

// Combines the sources into `bytes` bytes of contiguous memory. The sources are read from `offset`
// on, which counts bytes of the result's type.
using Fold = void (*)(const Sources& sources, int64_t offset, std::byte* to, int64_t bytes);

// Which sides of a copy belong to a tensor that is too large for the cache.
struct Uncached {
  bool from = false;
  bool to = false;
};

// The inner loops, which are compiled once per instruction set.
struct Loops {
  void (*copy)(const Plan& plan, const std::byte* from, std::byte* to, Uncached uncached);
  void (*copy_run)(const std::byte* from, std::byte* to, int64_t bytes);
  void (*stream_run)(const std::byte* from, std::byte* to, int64_t bytes);  // Non-temporal.
  Fold (*vector_fold)(Reduction reduction);     // Null where scalar_fold() has it.
  Fold (*widening_fold)(Reduction reduction);   // From its half type to float32.
  Fold (*narrowing_fold)(Reduction reduction);  // The other way, for SUM and AVG.
};

extern const Loops kPortableLoops;
extern const Loops kAvx2Loops;
extern const Loops kAvx512Loops;
extern const Loops kNeonLoops;

// Reductions that are compiled only once: fp8, and complex PRODUCT.
enum class Conversion { kNone, kToFloat32, kFromFloat32 };  // The last two are only for fp8.
Fold scalar_fold(Reduction reduction, Conversion conversion = Conversion::kNone);

}  // namespace densecoll::cpu
