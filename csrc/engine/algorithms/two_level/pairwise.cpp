// Two-level collectives for large tensors. In a round, each host exchanges one slice for each rail
// with every other host in turn: first the inputs, towards the shards' owners, and then the
// results. The results of one round travel beside the inputs of the next.

#include "engine/algorithms/two_level/shards.h"
#include "engine/algorithms/two_level/steps.h"

namespace densecoll {
namespace {

class PairwiseExchange {
 public:
  explicit PairwiseExchange(const Collective& c) : c_(c) {}

  void run() {
    const Operation operation = c_.call.operation;
    const int64_t rounds = shards_.rounds();
    for (int64_t round = 0; round <= rounds; ++round) {
      // Otherwise another step lies between the last input of a round and its first result.
      if (rounds == 1) steps_.drain();
      for (int shift = 1; shift < hosts_; ++shift) {
        if (round < rounds && reduces(operation)) reduce_inputs(round, shift);
        if (round < rounds && operation == Operation::kBroadcast) scatter_inputs(round, shift);
        if (round > 0 && operation != Operation::kReduceScatter) pass_results(round - 1, shift);
      }
    }
    steps_.drain();
    host_.release();
  }

 private:
  // A round's result is written while the results of two earlier rounds may still be on the wire.
  enum Buffer { kSent = 0, kReceived = 2, kResults = 4, kPartial = 7, kSpare = 8 };
  static_assert(kSpare + 1 == buffers_of(Algorithm::kTwoLevelPairwise));

  std::byte* next(Buffer pair) const { return host_.buffer(pair + steps_.parity()); }
  std::byte* place_for_result(int64_t round, const Slices& outputs) {
    std::byte* const place = host_.in_place_or(outputs, host_.buffer(kResults + round % 3));
    results_[round % 3] = place;
    return place;
  }

  // A host of one rank has nothing to reduce, and sends its input as it is.
  int operand_of(int shift) const {
    const std::span<const int> ranks = host_.topology.ranks_on(host_.after(shift));
    return ranks.size() == 1 ? ranks.front() : Partials::kPartial;
  }
  int64_t width_from(int shift) const {
    return operand_of(shift) == Partials::kPartial ? c_.chosen.wire.width : c_.width;
  }
  const std::byte* own_operand(const Slices& inputs, std::byte* buffer) {
    if (operand_of(0) != Partials::kPartial) return host_.collect(inputs, buffer);
    host_.reduce(inputs, partials_, buffer);
    return buffer;
  }

  void reduce_inputs(int64_t round, int shift) {
    const Slices inputs = shards_.inputs(round, shift);
    const int64_t count = shards_.count(round, 0);
    std::byte* const received = next(kReceived);
    steps_.send(shift, own_operand(inputs, next(kSent)), host_.count(inputs) * width_from(0));
    steps_.receive(-shift, received, count * width_from(-shift));
    steps_.launch([=, this] { accumulate(round, shift, {received, operand_of(-shift)}); });
  }

  void accumulate(int64_t round, int shift, Partials::Operand theirs) {
    const int64_t count = shards_.count(round, 0);
    std::byte* const partial = host_.buffer(kPartial);
    Partials::Operand operands[] = {{partial, Partials::kPartial}, theirs};
    if (shift == 1) {
      // A half type cannot be widened where it lies.
      const bool is_raw = operand_of(0) != Partials::kPartial;
      operands[0] = {own_operand(shards_.inputs(round, 0), is_raw ? host_.buffer(kSpare) : partial),
                     operand_of(0)};
    }
    if (shift < hosts_ - 1) return partials_.add(operands, count, partial);
    const Slices outputs = shards_.outputs(round, 0);
    std::byte* const result = place_for_result(round, outputs);
    partials_.finish(operands, count, partial, result);
    if (shards_.has_outputs()) host_.distribute(outputs, result);
  }

  void scatter_inputs(int64_t round, int shift) {
    const bool sends = host_.index == shards_.root_host();
    if (!sends && host_.after(-shift) != shards_.root_host()) return steps_.launch();
    Slices outputs = shards_.outputs(round, sends ? shift : 0);
    const int64_t bytes = host_.count(outputs) * c_.width;
    const std::byte* data;
    if (sends) {
      data = host_.collect(shards_.inputs(round, shift), next(kSent));
      steps_.send(shift, data, bytes);
    } else {
      std::byte* const place = place_for_result(round, outputs);
      steps_.receive(-shift, place, bytes);
      data = place;
    }
    steps_.launch([this, data, outputs = std::move(outputs)] { host_.distribute(outputs, data); });
  }

  void pass_results(int64_t round, int shift) {
    const bool collects = c_.call.operation == Operation::kAllGather && shift == 1;
    const std::byte*& own = results_[round % 3];
    if (collects) own = host_.collect(shards_.inputs(round, 0), host_.buffer(kResults + round % 3));
    if (shards_.are_wanted_on(host_.after(shift))) {
      steps_.send(shift, own, shards_.count(round, 0) * c_.width);
    }
    if (!shards_.are_wanted_on(host_.index)) return steps_.launch();
    Slices outputs = shards_.outputs(round, -shift);
    std::byte* const theirs = host_.in_place_or(outputs, next(kReceived));
    steps_.receive(-shift, theirs, host_.count(outputs) * c_.width);
    steps_.launch(
        [this, theirs, outputs = std::move(outputs)] { host_.distribute(outputs, theirs); });
    if (collects) host_.distribute(shards_.outputs(round, 0), own);
  }

  const Collective& c_;
  Host host_{c_};
  const int hosts_ = host_.topology.hosts();
  const Shards shards_{c_, host_};
  const Partials partials_{c_.facts, c_.chosen.wire, c_.kernels, host_.buffer(kSpare)};
  NetworkSteps steps_{c_, host_};
  const std::byte* results_[3] = {};
};

}  // namespace

void two_level_pairwise(const Collective& c) {
  PairwiseExchange(c).run();
}

void reduce_in_windows(const Collective& c) {
  Host host(c);
  const Shards shards(c, host);
  const Partials partials(c.facts, c.chosen.wire, c.kernels, nullptr);
  for (int64_t round = 0; round < shards.rounds(); ++round) {
    const Slices outputs = shards.outputs(round, 0);
    c.note_chunk(round, host.count(outputs) * c.width);
    std::byte* const result = host.in_place_or(outputs, host.buffer(0));
    host.reduce(shards.inputs(round, 0), partials, nullptr, result);
    host.distribute(outputs, result);
  }
  host.release();
}

}  // namespace densecoll
