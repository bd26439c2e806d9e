#include "engine/algorithms/coalesced.h"

#include <memory>
#include <span>

#include "base/digest.h"
#include "kernels/kernels.h"

namespace densecoll {
namespace {

// Up to here, two more copies cost less than an exchange for each tensor.
constexpr int64_t kMostFusedTensorBytes = 16 << 10;
constexpr int64_t kMostFusedBytes = 256 << 10;

// How many of the first parts can be one all_reduce. Only counts and dtypes decide.
size_t fusible(std::span<const Call> parts) {
  size_t fused = 0;
  for (int64_t total = 0; fused < parts.size(); ++fused) {
    const Call& part = parts[fused];
    if (part.operation != Operation::kAllReduce) break;
    const int64_t bytes = part.blocks[0].count() * part.dtype.width;
    total += bytes;
    if (part.dtype.name != parts[0].dtype.name || bytes > kMostFusedTensorBytes ||
        total > kMostFusedBytes) {
      break;
    }
  }
  return fused;
}

void reduce_as_one(std::span<const Call> parts, const Manifest::Run& run, const Kernels& kernels,
                   std::shared_ptr<std::byte[]>& flat) {
  const int width = parts[0].dtype.width;
  int64_t count = 0;
  for (const Call& part : parts) count += part.blocks[0].count();
  flat = std::make_unique_for_overwrite<std::byte[]>(count * width);
  std::vector<Piece> pieces;
  std::byte* next = flat.get();
  for (const Call& part : parts) {
    pieces.push_back({&part.blocks[0].view, part.blocks[0].range, next});
    next += part.blocks[0].count() * width;
  }
  Call fused = part_of(parts[0], Operation::kAllReduce);
  fused.blocks.emplace_back(View::flat(flat.get(), width, count));
  kernels.pack_all(pieces);
  run({&fused, 1});
  kernels.unpack_all(pieces);
  flat.reset();
}

}  // namespace

Manifest coalesce(std::vector<Call> parts) {
  Digest digest;
  for (const Call& part : parts) {
    for (char letter : part.dtype.name) digest.add(letter);
    for (const Block& block : part.blocks) digest.add(block.count());
  }
  return {std::ssize(parts), digest.nonzero(),
          [parts = std::move(parts), flat = std::shared_ptr<std::byte[]>()](
              const Manifest::Run& run, const Kernels& kernels) mutable {
            if (!parts.empty() && parts[0].on_gpu) return run(parts);
            for (std::span<const Call> rest = parts; !rest.empty();) {
              const size_t taken = std::max(fusible(rest), size_t{1});
              taken > 1 ? reduce_as_one(rest.first(taken), run, kernels, flat) : run(rest.first(1));
              rest = rest.subspan(taken);
            }
          }};
}

}  // namespace densecoll
