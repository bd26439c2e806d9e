#pragma once

#include <functional>
#include <utility>

#include "engine/select.h"
#include "engine/trace.h"
#include "kernels/kernels.h"
#include "transport/subgroup.h"

namespace densecoll {

// Takes steps on a subgroup's two lanes in turn. Each is started before the last is awaited, so
// that kernels run while the connection works.
class Pipeline {
 public:
  explicit Pipeline(Subgroup& ranks) : ranks_(ranks) {}

  int64_t steps() const { return steps_; }
  // The next step's. What the step before last used is free again.
  Lane& lane() const { return ranks_.lane(steps_ % 2); }

  // Starts that step, and completes the one before. `then` runs once this one has arrived.
  void launch(std::function<void()> then) {
    lane().launch();
    drain();
    ++steps_;
    pending_ = std::move(then);
  }

  void drain() {
    if (!pending_) return;
    ranks_.lane(1 - steps_ % 2).wait();
    std::exchange(pending_, nullptr)();
  }

 private:
  Subgroup& ranks_;
  int64_t steps_ = 0;
  std::function<void()> pending_;
};

// A call on which the ranks of a subgroup have agreed, with the steps that algorithms are made of.
// The call's views are in wire order. For one thread, and all that it refers to must outlive it.
class Collective {
 public:
  Collective(const Call& call, const Facts& facts, const Selection& chosen, Subgroup& ranks,
             const Kernels& kernels, const OperationContext& context, Trace* trace)
      : call(call),
        facts(facts),
        chosen(chosen),
        ranks(ranks),
        rank(ranks.rank),
        size(ranks.size),
        width(facts.width),
        trace(trace),
        kernels(kernels),
        context(context) {}

  const Call& call;
  const Facts& facts;
  const Selection chosen;
  Subgroup& ranks;
  const int rank;
  const int size;
  const int64_t width;
  Trace* const trace;  // Null unless the call is logged.
  const Kernels& kernels;
  const OperationContext& context;

  const Capabilities& capabilities() const { return ranks.connection.capabilities(); }

  // Called before each chunk is started, with its number from 0.
  void note_chunk(int64_t number, int64_t bytes) const {
    if (trace) trace->note_chunk(bytes);
    if (number > 1) context.notice_ctrl_c();
  }
  // A Pipeline that calls start(lane, step) for each step, and finish(lane, step) once it has
  // arrived.
  void pipeline_steps(int64_t steps, auto start, auto finish) const {
    Pipeline pipeline(ranks);
    const auto conclude = [&](int64_t step) {
      finish(ranks.lane(step % 2), step);
      ranks.lane(step % 2).release();
    };
    for (int64_t step = 0; step < steps; ++step) {
      start(pipeline.lane(), step);
      pipeline.launch([&conclude, step] { conclude(step); });
    }
    pipeline.drain();
  }

  // The chunk with this number, of `count` elements in all.
  Range chunk_at(int64_t number, int64_t count) const {
    return Range{number * chosen.chunk, (number + 1) * chosen.chunk}.clipped(count);
  }
  // pipeline_steps() with a step for each chunk, whose range start() and finish() are given.
  void pipeline(int64_t count, auto start, auto finish) const {
    pipeline_steps(
        divided_up(count, chosen.chunk),
        [&](Lane& lane, int64_t step) {
          note_chunk(step, chunk_at(step, count).size() * width);
          start(lane, chunk_at(step, count));
        },
        [&](Lane& lane, int64_t step) { finish(lane, chunk_at(step, count)); });
  }
  // pipeline() for native calls. start() returns where the result lands, which finish() is given.
  void pipeline_native(auto start, auto finish) const {
    std::byte* results[2];
    pipeline(
        facts.longest, [&](Lane& lane, Range range) { results[lane.index()] = start(lane, range); },
        [&](Lane& lane, Range range) { finish(results[lane.index()], range); });
  }

  // ---- Kernels, on a chunk of a block.

  void pack(const Block& block, Range chunk, std::byte* to) const;
  // pack() into a buffer that is then sent.
  void pack_outgoing(const Block& block, Range chunk, std::byte* to) const;
  // Does nothing if `from` is the block's own memory.
  void unpack(const std::byte* from, const Block& block, Range chunk) const;
  // Packs or unpacks a chunk of every block but that of `except`, at packed(peer), in one launch.
  // packed() is called in rank order, for the chunks that are not empty.
  void pack_each(std::span<const Block> blocks, Range chunk, int except, auto packed) const {
    pack_pieces(pieces(blocks, chunk, except, packed), blocks.front());
  }
  void unpack_each(std::span<const Block> blocks, Range chunk, int except, auto packed) const {
    unpack_pieces(pieces(blocks, chunk, except, packed), blocks.front());
  }
  static constexpr int kNobody = -1;
  // Adds a chunk to the list for such a launch, unless `packed` is its own memory.
  void add_piece(std::vector<Piece>& pieces, const Block& block, Range chunk,
                 const std::byte* packed) const;
  // These two make that launch. `like` is one of the pieces' blocks.
  void pack_pieces(std::span<const Piece> pieces, const Block& like) const;
  void unpack_pieces(std::span<const Piece> pieces, const Block& like) const;
  // Reduces source(rank) over all ranks, in rank order. A block of float32 gets the unrounded
  // result.
  void reduce(auto source, const Block& block, Range chunk) const {
    std::byte room[256];
    std::pmr::monotonic_buffer_resource memory(room, sizeof room);
    std::pmr::vector<const std::byte*> sources(size, &memory);
    for (int peer = 0; peer < size; ++peer) sources[peer] = source(peer);
    reduce_sources(sources, block, chunk);
  }

  // ---- Memory for a chunk on the wire.

  // The chunk's own memory, if that can be sent or received into; or else null.
  std::byte* uncopied(const Block& block, Range chunk) const {
    return chosen.sends_uncopied ? block.contiguous_data(chunk) : nullptr;
  }
  // Where a result for the chunk can land and be sent on from: its own memory, or else the lane's.
  std::byte* buffer_for(Lane& lane, const Block& block, Range chunk) const;
  // buffer_for(), filled with the chunk's data.
  std::byte* packed(Lane& lane, const Block& block, Range chunk) const;

  // ---- Native reductions, whose wire type may be float32.

  NativeReduction native_reduction() const { return {*chosen.native, call.factor}; }
  void pack_native(const Block& block, Range chunk, std::byte* to) const;
  std::byte* native_buffer_for(Lane& lane, const Block& block, Range chunk) const;
  // native_buffer_for() the call's one block, filled with the input's chunk.
  std::byte* packed_native(Lane& lane, Range chunk) const;
  // Multiplies packed operands by this rank's factor, if a sum takes the place of PREMUL_SUM.
  void premultiply(std::byte* data, int64_t count) const;
  // Unpacks the result, and divides it if a sum took the place of AVG. A widened one is then
  // rounded, unless the block is of float32.
  void finish_native(const std::byte* from, const Block& block, Range chunk) const;

  // ---- Pairwise steps, on a chunk of each rank's block.

  // A block, cut into one share for each rank.
  std::vector<Block> shares_of(const Block& block) const;
  // Sends each peer its block.
  void send_each(Lane& lane, std::span<const Block> blocks, Range chunk) const;
  // Receives each peer's block. finish_gather() completes them.
  void receive_each(Lane& lane, std::span<const Block> blocks, Range chunk) const;
  // Receives so many bytes from each peer, for Lane::received().
  void receive_operands(Lane& lane, int64_t bytes) const;
  // Sends `mine` to every peer and receives theirs.
  void start_gather(Lane& lane, const std::byte* mine, std::span<const Block> blocks,
                    Range chunk) const;
  void finish_gather(Lane& lane, std::span<const Block> blocks, Range chunk) const;
  // Sends each peer its block, and receives their copies of ours. finish_scatter() reduces those.
  void start_scatter(Lane& lane, std::span<const Block> blocks, Range chunk) const;
  void finish_scatter(Lane& lane, const Block& own, Range chunk, const Block& to,
                      Range to_chunk) const;

 private:
  std::vector<Piece> pieces(std::span<const Block> blocks, Range chunk, int except,
                            auto packed) const {
    std::vector<Piece> found;
    for (int peer = 0; peer < size; ++peer) {
      if (peer == except || blocks[peer].bytes(chunk) == 0) continue;
      add_piece(found, blocks[peer], chunk, packed(peer));
    }
    return found;
  }
  void count(const Block& block, Range chunk) const;
  void reduce_sources(std::span<const std::byte* const> sources, const Block& block,
                      Range chunk) const;
};

// Runs the chosen algorithm, by one of the functions below.
void run(const Collective& c);
void finish_inline(const Collective& c);
void all_gather(const Collective& c);
void reduce_scatter(const Collective& c);
void all_reduce(const Collective& c);
void broadcast(const Collective& c);
void reduce(const Collective& c);
void all_to_all(const Collective& c);  // Also gather and scatter.
void two_level_pairwise(const Collective& c);
void two_level_bruck(const Collective& c);
void all_to_all_by_host(const Collective& c);
void reduce_natively_widened(const Collective& c);
void exchange_natively(const Collective& c);
void reduce_in_rank_order(const Collective& c);
void reduce_in_windows(const Collective& c);

}  // namespace densecoll
