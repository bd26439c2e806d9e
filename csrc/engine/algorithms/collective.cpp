#include "engine/algorithms/collective.h"

namespace densecoll {
namespace {

// The most that the algorithm will acquire, in all of its chunks.
int64_t staging_bound(const Collective& c) {
  const Call& call = c.call;
  // Our own kernel reads a copy from each rank.
  const bool is_native = c.chosen.native.has_value();
  const bool exchanges = c.chosen.algorithm == Algorithm::kNativeAllToAll;
  const int copies = c.chosen.wire.widened                   ? 4
                     : exchanges                             ? (is_pairwise(call.operation) ? 1 : 2)
                     : reduces(call.operation) && !is_native ? c.size + 2
                                                             : 1;
  const bool strided_only = is_pairwise(call.operation) && !exchanges;
  int64_t bytes = 0;
  for (const std::span<const Block> blocks :
       {std::span(call.blocks), std::span(call.outgoing), std::span(&call.single, 1)}) {
    for (const Block& block : blocks) {
      if (!strided_only || !block.is_packed()) bytes += block.count() * c.width;
    }
  }
  return copies * bytes + 2 * least_lane_bytes(c.size);  // Each buffer is aligned.
}

}  // namespace

void run(const Collective& c) {
  const Operation operation = c.call.operation;
  if (c.capabilities().on_stream) c.ranks.connection.prepare(staging_bound(c));
  if (c.trace) c.trace->note_algorithm(c.chosen.name());
  switch (c.chosen.algorithm) {
    case Algorithm::kInline:
      return finish_inline(c);
    case Algorithm::kInRankOrder:
      return reduce_in_rank_order(c);
    case Algorithm::kTwoLevelPairwise:
      return two_level_pairwise(c);
    case Algorithm::kTwoLevelBruck:
      return two_level_bruck(c);
    case Algorithm::kCombined:
      return all_to_all_by_host(c);
    case Algorithm::kWindowed:
      return reduce_in_windows(c);
    case Algorithm::kNativeWidened:
      return reduce_natively_widened(c);
    case Algorithm::kNativeAllToAll:
      return exchange_natively(c);
    default:
      break;
  }
  switch (operation) {
    case Operation::kAllGather:
      return all_gather(c);
    case Operation::kReduceScatter:
      return reduce_scatter(c);
    case Operation::kAllReduce:
      return all_reduce(c);
    case Operation::kBroadcast:
      return broadcast(c);
    case Operation::kReduce:
      return reduce(c);
    default:
      return all_to_all(c);
  }
}

void Collective::count(const Block& block, Range chunk) const {
  if (!block.is_packed()) ranks.traffic.packed += block.bytes(chunk);
}

void Collective::pack(const Block& block, Range chunk, std::byte* to) const {
  count(block, chunk);
  if (block.converts()) return pack_pieces({{{&block.view, block.locate(chunk), to}}}, block);
  kernels.pack(block.view, block.locate(chunk), to);
}

void Collective::pack_outgoing(const Block& block, Range chunk, std::byte* to) const {
  if (!capabilities().shared_buffers) return pack(block, chunk, to);
  count(block, chunk);
  pack_pieces({{{&block.view, block.locate(chunk), to, /*for_peer=*/true}}}, block);
}

void Collective::unpack(const std::byte* from, const Block& block, Range chunk) const {
  count(block, chunk);
  if (block.converts()) {
    unpack_pieces({{{&block.view, block.locate(chunk), const_cast<std::byte*>(from)}}}, block);
  } else if (from != block.contiguous_data(chunk)) {
    kernels.unpack(from, block.view, block.locate(chunk));
  }
}

void Collective::pack_pieces(std::span<const Piece> pieces, const Block& like) const {
  like.converts() ? kernels.pack_converted(call.dtype.scalar, pieces) : kernels.pack_all(pieces);
}

void Collective::unpack_pieces(std::span<const Piece> pieces, const Block& like) const {
  like.converts() ? kernels.unpack_converted(call.dtype.scalar, pieces, 1)
                  : kernels.unpack_all(pieces);
}

void Collective::add_piece(std::vector<Piece>& pieces, const Block& block, Range chunk,
                           const std::byte* packed) const {
  count(block, chunk);
  if (packed == block.contiguous_data(chunk)) return;
  pieces.push_back({&block.view, block.locate(chunk), const_cast<std::byte*>(packed),
                    capabilities().shared_buffers});
}

void Collective::reduce_sources(std::span<const std::byte* const> sources, const Block& block,
                                Range chunk) const {
  count(block, chunk);
  const auto kernel = block.view.width() > width ? &Kernels::reduce_widened : &Kernels::reduce;
  (kernels.*kernel)(call.reduction(), {sources, facts.factors, size}, block.view,
                    block.locate(chunk));
}

std::byte* Collective::buffer_for(Lane& lane, const Block& block, Range chunk) const {
  return chosen.sends_uncopied && block.is_packed() ? block.contiguous_data(chunk)
                                                    : lane.acquire(block.bytes(chunk));
}

std::byte* Collective::packed(Lane& lane, const Block& block, Range chunk) const {
  std::byte* const data = buffer_for(lane, block, chunk);
  if (data != block.contiguous_data(chunk)) pack_outgoing(block, chunk, data);
  return data;
}

void Collective::pack_native(const Block& block, Range chunk, std::byte* to) const {
  if (!chosen.wire.widened) return pack(block, chunk, to);
  count(block, chunk);
  kernels.pack_converted(call.dtype.scalar, {{{&block.view, block.locate(chunk), to}}});
}

std::byte* Collective::native_buffer_for(Lane& lane, const Block& block, Range chunk) const {
  return chosen.wire.widened ? lane.acquire(block.locate(chunk).size() * chosen.wire.width)
                             : buffer_for(lane, block, chunk);
}

std::byte* Collective::packed_native(Lane& lane, Range chunk) const {
  std::byte* const data = native_buffer_for(lane, call.blocks.front(), chunk);
  if (data != call.input().contiguous_data(chunk)) pack_native(call.input(), chunk, data);
  return data;
}

void Collective::premultiply(std::byte* data, int64_t count) const {
  if (!chosen.premultiplies(facts)) return;
  const std::byte* const source = data;
  kernels.reduce(call.reduction(), {{&source, 1}, {&call.factor, 1}, size},
                 View::flat(data, call.dtype.width, count), {0, count});
}

void Collective::finish_native(const std::byte* from, const Block& block, Range chunk) const {
  const bool divides = call.op == ReduceOp::kAvg && chosen.native->op != call.op;
  if (!chosen.wire.widened) {
    return divides ? reduce_sources({&from, 1}, block, chunk) : unpack(from, block, chunk);
  }
  count(block, chunk);
  const Piece piece{&block.view, block.locate(chunk), const_cast<std::byte*>(from)};
  if (block.view.width() == width) {
    return kernels.unpack_converted(call.dtype.scalar, {&piece, 1}, divides ? size : 1);
  }
  kernels.reduce({Scalar::kFloat32, divides ? ReduceOp::kAvg : ReduceOp::kSum},
                 {{&from, 1}, {}, size}, block.view, piece.range);
}

std::vector<Block> Collective::shares_of(const Block& block) const {
  // Whole cache lines, so that every share is as well aligned as the first.
  const int64_t share = aligned_up(divided_up(block.count(), size) * width) / width;
  std::vector<Block> shares(size, block);
  for (int peer = 0; peer < size; ++peer) {
    shares[peer].range = block.locate({peer * share, (peer + 1) * share});
  }
  return shares;
}

// Each rank starts with its neighbour, so that no rank is everyone's first target.

void Collective::send_each(Lane& lane, std::span<const Block> blocks, Range chunk) const {
  std::vector<std::byte*> outgoing(size);
  pack_each(blocks, chunk, rank,
            [&](int peer) { return outgoing[peer] = buffer_for(lane, blocks[peer], chunk); });
  for (int step = 1; step < size; ++step) {
    const int target = (rank + step) % size;
    const int64_t bytes = blocks[target].bytes(chunk);
    if (bytes > 0) lane.send(target, outgoing[target], bytes);
  }
}

void Collective::receive_each(Lane& lane, std::span<const Block> blocks, Range chunk) const {
  for (int step = 1; step < size; ++step) {
    const int source = (rank - step + size) % size;
    const int64_t bytes = blocks[source].bytes(chunk);
    if (bytes > 0) lane.receive(source, uncopied(blocks[source], chunk), bytes);
  }
}

// What a peer sends from its tensor has to be copied, even where buffers are shared.
void Collective::receive_operands(Lane& lane, int64_t bytes) const {
  for (int step = 1; step < size && bytes > 0; ++step) {
    lane.receive((rank - step + size) % size, chosen.sends_uncopied ? lane.acquire(bytes) : nullptr,
                 bytes);
  }
}

void Collective::start_gather(Lane& lane, const std::byte* mine, std::span<const Block> blocks,
                              Range chunk) const {
  const int64_t bytes = blocks[rank].bytes(chunk);
  for (int step = 1; step < size && bytes > 0; ++step) lane.send((rank + step) % size, mine, bytes);
  receive_each(lane, blocks, chunk);
}

void Collective::finish_gather(Lane& lane, std::span<const Block> blocks, Range chunk) const {
  unpack_each(blocks, chunk, rank, [&](int peer) { return lane.received(peer); });
}

void Collective::start_scatter(Lane& lane, std::span<const Block> blocks, Range chunk) const {
  send_each(lane, blocks, chunk);
  receive_operands(lane, blocks[rank].bytes(chunk));
}

void Collective::finish_scatter(Lane& lane, const Block& own, Range chunk, const Block& to,
                                Range to_chunk) const {
  std::byte* const mine =
      own.is_packed() ? own.contiguous_data(chunk) : lane.acquire(own.bytes(chunk));
  if (!own.is_packed()) pack(own, chunk, mine);
  reduce([&](int peer) { return peer == rank ? mine : lane.received(peer); }, to, to_chunk);
}

}  // namespace densecoll
