#include "engine/algorithms/collective.h"

namespace densecoll {
namespace {

// Copies this rank's block to itself. Only a copy between two strided views takes staging.
void copy_own(const Collective& c, Lane& lane, Range range) {
  const Block& from = c.call.outgoing[c.rank];
  const Block& to = c.call.blocks[c.rank];
  if (c.call.in_place || from.bytes(range) == 0) return;
  std::byte* data = from.contiguous_data(range);
  if (!data) {
    data = to.view.contiguous() ? to.contiguous_data(range) : lane.acquire(from.bytes(range));
    c.pack(from, range, data);
  }
  c.unpack(data, to, range);
}

// A step moves one chunk to and from a window of peers. Those for which skips() holds are left out.
void exchange_in_windows(const Collective& c, auto skips) {
  const int window = c.chosen.window;
  const int64_t windows = std::max<int64_t>(divided_up(c.size - 1, window), 1);
  const auto for_each_peer = [&](int64_t step, int direction, const std::vector<Block>& blocks,
                                 auto visit) {
    const Range chunk = c.chunk_at(step / windows, c.facts.longest);
    const int first = 1 + step % windows * window;
    for (int shift = first; shift < std::min(first + window, c.size); ++shift) {
      const int peer = (c.rank + direction * shift + c.size) % c.size;
      if (!skips(peer) && blocks[peer].bytes(chunk) > 0) visit(peer, blocks[peer], chunk);
    }
  };
  const auto start = [&](Lane& lane, int64_t step) {
    const Range range = c.chunk_at(step / windows, c.facts.longest);
    c.note_chunk(step, range.size() * c.width);
    std::vector<Piece> pieces;
    for_each_peer(step, 1, c.call.outgoing, [&](int peer, const Block& block, Range chunk) {
      std::byte* const data = c.buffer_for(lane, block, chunk);
      c.add_piece(pieces, block, chunk, data);
      lane.send(peer, data, block.bytes(chunk));
    });
    c.kernels.pack_all(pieces);
    for_each_peer(step, -1, c.call.blocks, [&](int peer, const Block& block, Range chunk) {
      lane.receive(peer, c.uncopied(block, chunk), block.bytes(chunk));
    });
    lane.launch();
    if (step % windows == 0 && !skips(c.rank)) copy_own(c, lane, range);
  };
  const auto finish = [&](Lane& lane, int64_t step) {
    std::vector<Piece> pieces;
    for_each_peer(step, -1, c.call.blocks, [&](int peer, const Block& block, Range chunk) {
      c.add_piece(pieces, block, chunk, lane.received(peer));
    });
    c.kernels.unpack_all(pieces);
  };
  c.pipeline_steps(divided_up(c.facts.longest, c.chosen.chunk) * windows, start, finish);
}

// The blocks between the ranks of this host, as a call of its own over shared memory.
void exchange_within_host(const Collective& c) {
  const Topology& topology = *c.capabilities().topology;
  Subgroup local(*c.ranks.connection.local(), c.ranks.traffic);
  Call call = part_of(c.call, c.call.operation);
  call.in_place = c.call.in_place;
  for (int peer : topology.ranks_on(topology.host_of(c.rank))) {
    call.blocks.push_back(c.call.blocks[peer]);
    call.outgoing.push_back(c.call.outgoing[peer]);
  }
  Facts facts = c.facts;
  facts.size = local.size;
  all_to_all({call, facts, select(facts, local.connection.capabilities()), local, c.kernels,
              c.context, c.trace});
}

}  // namespace

void all_to_all(const Collective& c) {
  const bool spans_hosts = c.capabilities().spans_hosts();
  if (spans_hosts) exchange_within_host(c);
  exchange_in_windows(c, [&](int peer) {
    return spans_hosts && c.capabilities().topology->share_host(c.rank, peer);
  });
}

}  // namespace densecoll
