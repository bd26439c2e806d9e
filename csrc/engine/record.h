#pragma once

#include <array>
#include <cstdint>
#include <cstring>
#include <tuple>

#include "engine/call.h"
#include "transport/transport.h"

namespace densecoll {

// How a rank's memory lies relative to a wire order. A trait counts when all ranks have it.
enum Trait : uint8_t {
  kAdjacent = 1,    // The blocks are one contiguous buffer, in rank order.
  kStrided = 2,     // Every block has to be staged.
  kSeparate = 4,    // The single tensor is contiguous, and is not one of the blocks.
  kContiguous = 8,  // No block has to be staged, and nor has the single tensor.
};

// What each rank tells the others at the start of a collective.
struct Record {
  std::array<char, 16> dtype;
  int64_t count;    // Over all blocks.
  uint64_t splits;  // A digest of the blocks' counts, or 0 when they are equal.
  // For WireOrder. Each is 0 where it does not apply.
  uint64_t shapes;       // A digest of the blocks' shapes.
  uint64_t orders;       // A digest of their storage orders.
  uint64_t asked_order;  // An order of the dimensions that suits this rank.
  double factor;
  uint32_t sequence;
  int32_t root;
  Operation operation;
  ReduceOp op;
  uint8_t refused;
  uint8_t on_gpu;
  uint8_t logical_traits;
  uint8_t storage_traits;

  // The part in which ranks must match.
  auto signature() const {
    return std::tie(sequence, operation, refused, dtype, count, splits, op, root, on_gpu);
  }
};
static_assert(sizeof(Record) == kRecordBytes);

// After Transport::exchange_greetings().
inline Record record_from(const Transport& transport, int rank) {
  Record record;
  std::memcpy(&record, transport.greeting_from(rank), sizeof record);
  return record;
}

}  // namespace densecoll
