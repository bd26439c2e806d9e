#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstring>
#include <tuple>

#include "base/digest.h"
#include "engine/agreement/order_code.h"
#include "engine/facts.h"

namespace densecoll {

// The properties of a call that must match only on NCCL, where no agreement precedes it.
enum Form : uint8_t {
  kFlat = 1,       // The call's blocks are the parts of one tensor.
  kCaptured = 2,   // The call is being captured in a CUDA graph.
  kAgreed = 4,     // An agreement precedes the call, so the header holds only the operation.
  kForwarded = 8,  // Call::forwarded.
};
// The rest of Header::form holds the call's Float32Parts.
inline constexpr int kFormBits = 4;

// What each rank tells the others at the start of a collective.
//
// In a pairwise call, `count` is that of the rank's largest block. Each digest is then a balance: a
// hash for each block that the rank sends, less one for each that it expects. The two ends of every
// pair match if the balances of all ranks add up to 0.
struct Header {
  std::array<char, 16> dtype;
  int64_t count;    // Over all blocks.
  uint64_t splits;  // A digest of the blocks' counts, or 0 when they are equal.
  // For WireOrder. Each is 0 where it does not apply.
  uint64_t shapes;  // A digest of the blocks' shapes. In a barrier, Call::gpu_id.
  uint64_t orders;  // A digest of their storage orders.
  // The storage order of the rank's large blocks, and any other that one of its large views has.
  OrderCode block_order;
  OrderCode other_order;
  uint32_t declared_shape;  // DeclaredShape::digest(), or 0 if the caller declared no shape.
  double factor;
  uint32_t sequence;
  int32_t root;
  Operation operation;
  ReduceOp op;
  uint8_t refused;
  uint8_t on_gpu;
  uint8_t unexportable : 4;
  uint8_t among_threads : 4;
  uint8_t logical_traits;
  uint8_t storage_traits;
  uint8_t form;  // Only a CallRecord on NCCL sets its Forms.

  // The part in which ranks must match.
  auto signature() const {
    const bool own_counts = is_pairwise(operation);
    // A mismatch that an agreement finds leaves the group usable, so the CallChecker ignores it.
    const bool is_any = form & kAgreed && operation != Operation::kBarrier;
    return std::tuple(sequence, is_any ? Operation::kAllReduce : operation, refused, dtype,
                      own_counts ? 0 : count, own_counts ? 0 : splits, op, root, on_gpu, form);
  }
};
static_assert(sizeof(Header) == kHeaderBytes);

// Fills in what the call says, but for the counts and the layouts.
inline Header header_of(const Call& call) {
  Header header{};
  header.operation = call.operation;
  header.refused = call.refused;
  if (call.refused) return header;
  header.dtype = call.dtype.name;
  header.form = call.float32 << kFormBits;
  header.op = call.op;
  header.factor = call.factor;
  header.shapes = call.gpu_id;
  header.root = call.root;
  header.on_gpu = call.on_gpu;
  header.unexportable = call.unexportable;
  if (call.declared) header.declared_shape = call.declared->digest();
  return header;
}

// Compares the shapes that the ranks declare. A rank that declares none matches any.
class ShapeCheck {
 public:
  void consider(const Header& theirs) {
    if (theirs.declared_shape == 0) return;
    differ_ = differ_ || (last_ != 0 && last_ != theirs.declared_shape);
    last_ = theirs.declared_shape;
  }
  bool differ() const { return differ_; }

 private:
  uint32_t last_ = 0;
  bool differ_ = false;
};

// The balance of a pairwise call. describe(block, digest) adds what the two ends must share.
uint64_t balance_of(const Call& call, int rank, const auto& describe) {
  const auto hash = [&](int sender, int receiver, const Block& block) -> uint64_t {
    if (block.count() == 0) return 0;
    Digest digest;
    digest.add(sender);
    digest.add(receiver);
    describe(block, digest);
    return digest.value();
  };
  uint64_t balance = 0;
  for (int peer = 0; peer < std::ssize(call.blocks); ++peer) {
    balance += hash(rank, peer, call.outgoing[peer]) - hash(peer, rank, call.blocks[peer]);
  }
  return balance;
}

// header_of() with the counts, for a collective.
inline Header counted_header_of(const Call& call, int rank) {
  Header header = header_of(call);
  if (call.refused) return header;
  const auto by_count = [](const Block& a, const Block& b) { return a.count() != b.count(); };
  if (is_composite(call.operation)) {
    header.count = call.manifest.count;
    header.splits = call.manifest.digest;
  } else if (is_pairwise(call.operation)) {
    for (const auto* side : {&call.blocks, &call.outgoing}) {
      for (const Block& block : *side) header.count = std::max(header.count, block.count());
    }
    header.splits =
        balance_of(call, rank, [](const Block& block, Digest& sum) { sum.add(block.count()); });
  } else {
    for (const Block& block : call.blocks) header.count += block.count();
    if (std::ranges::adjacent_find(call.blocks, by_count) == call.blocks.end()) return header;
    Digest splits;
    for (const Block& block : call.blocks) splits.add(block.count());
    header.splits = splits.nonzero();
  }
  return header;
}

// After an exchange of headers: whether all ranks have made the same call. Gives consider() each
// rank and its header, for as long as they match.
bool headers_match(const Connection& connection, const Header& mine, auto consider) {
  ShapeCheck shapes;
  uint64_t balance = 0;
  for (int peer = 0; peer < connection.size(); ++peer) {
    const Header theirs = connection.header_as<Header>(peer);
    if (theirs.signature() != mine.signature()) return false;
    shapes.consider(theirs);
    balance += theirs.splits;
    consider(peer, theirs);
  }
  return !shapes.differ() && (balance == 0 || !is_pairwise(mine.operation));
}

}  // namespace densecoll
