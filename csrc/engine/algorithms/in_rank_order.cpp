// Reductions in rank order, for a group so large that a lane cannot hold a long chunk from every
// rank at once. Each rank owns a share, meets a window of peers in each step, and adds their
// operands to a running partial. All go through the windows from rank 0 up, so those of window g
// meet those of window h after g + h steps, and every link is busy once that pipeline is full.

#include "engine/algorithms/collective.h"
#include "engine/partials.h"

namespace densecoll {

void reduce_in_rank_order(const Collective& c) {
  const Call& call = c.call;
  const std::vector<Block> inputs = call.splits() ? call.blocks : c.shares_of(call.input());
  const std::vector<Block> outputs =
      call.splits() ? std::vector(c.size, call.single) : c.shares_of(call.blocks.front());
  const auto wants_results = [&](int rank) {
    return call.operation != Operation::kReduce || rank == call.root;
  };

  // Every step acquires this room first, so it is the same memory each time, and keeps its data.
  // Lane 0 has the partial, and lane 1 the result.
  std::byte* rooms[2] = {};
  const auto in_windows = [&](auto start, auto finish) {
    const auto window = [&](int64_t step) {
      return Range{step * c.chosen.window, (step + 1) * c.chosen.window}.clipped(c.size);
    };
    c.pipeline_steps(
        divided_up(c.size, c.chosen.window),
        [&](Lane& lane, int64_t step) {
          c.note_chunk(step, c.chosen.chunk * c.width);
          rooms[lane.index()] = lane.acquire(c.chosen.chunk * c.chosen.wire.width);
          for (int peer = window(step).begin; peer < window(step).end; ++peer) {
            if (peer != c.rank) start(lane, peer);
          }
        },
        [&](Lane& lane, int64_t step) { finish(lane, window(step)); });
  };

  const int64_t longest = call.splits() ? c.facts.longest : inputs.front().count();
  for (int64_t number = 0; number * c.chosen.chunk < longest; ++number) {
    const Range chunk = c.chunk_at(number, longest);
    const Block& own = inputs[c.rank];
    const int64_t count = own.locate(chunk).size();
    in_windows(
        [&](Lane& lane, int peer) {
          const int64_t bytes = inputs[peer].bytes(chunk);
          if (bytes > 0) lane.send(peer, c.packed(lane, inputs[peer], chunk), bytes);
          if (count > 0) lane.receive(peer, nullptr, own.bytes(chunk));
        },
        [&](Lane& lane, Range peers) {
          if (count == 0) return;
          std::vector<Partials::Operand> operands;
          if (peers.begin > 0) operands.push_back({rooms[0], Partials::kPartial});
          for (int peer = peers.begin; peer < peers.end; ++peer) {
            operands.push_back(
                {peer == c.rank ? c.packed(lane, own, chunk) : lane.received(peer), peer});
          }
          const Partials partials(c.facts, c.chosen.wire, c.kernels, /*spare=*/rooms[1]);
          peers.end < c.size ? partials.add(operands, count, rooms[0])
                             : partials.finish(operands, count, rooms[0], rooms[1]);
        });
    if (count > 0 && wants_results(c.rank)) c.unpack(rooms[1], outputs[c.rank], chunk);
    if (call.splits()) continue;

    const auto comes_from = [&](int peer) {
      return peer != c.rank && wants_results(c.rank) && outputs[peer].bytes(chunk) > 0;
    };
    in_windows(
        [&](Lane& lane, int peer) {
          if (count > 0 && wants_results(peer)) lane.send(peer, rooms[1], own.bytes(chunk));
          if (!comes_from(peer)) return;
          lane.receive(peer, c.uncopied(outputs[peer], chunk), outputs[peer].bytes(chunk));
        },
        [&](Lane& lane, Range peers) {
          for (int peer = peers.begin; peer < peers.end; ++peer) {
            if (comes_from(peer)) c.unpack(lane.received(peer), outputs[peer], chunk);
          }
        });
  }
}

}  // namespace densecoll
