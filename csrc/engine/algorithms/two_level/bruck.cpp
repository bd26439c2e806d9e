// Two-level collectives in a logarithmic number of steps, for small shards. A rail holds its
// slices of all shards, starting with its own host's. Bruck's all_gather spreads the results, and
// the same steps backwards are a reduce_scatter.

#include <bit>

#include "engine/algorithms/two_level/shards.h"
#include "engine/algorithms/two_level/steps.h"

namespace densecoll {
namespace {

class BruckExchange {
 public:
  explicit BruckExchange(const Collective& c) : c_(c) {}

  void run() {
    const Operation operation = c_.call.operation;
    const bool spreads = operation != Operation::kReduceScatter;
    for (round_ = 0; round_ < shards_.rounds(); ++round_) {
      for (int shift = 0; shift < hosts_; ++shift) {
        starts_[shift + 1] = starts_[shift] + shards_.count(round_, shift);
      }
      if (reduces(operation)) {
        reduce_scatter();
      } else if (operation == Operation::kBroadcast) {
        scatter();
      } else {
        collect(1);
      }
      if (spreads) all_gather();
      if (!shards_.has_outputs()) continue;
      host_.distribute(shards_.outputs(round_, 0, spreads ? hosts_ : 1), results_);
    }
    host_.release();
  }

 private:
  enum Buffer { kResults, kPartials, kReceived, kSpare };
  static_assert(kSpare + 1 == buffers_of(Algorithm::kTwoLevelBruck));

  // The elements of so many hosts' slices, from the one that is `shift` places on.
  int64_t count(int shift, int hosts) const { return starts_[shift + hosts] - starts_[shift]; }
  int longest_distance() const { return std::bit_floor(static_cast<unsigned>(hosts_ - 1)); }
  void step() {
    steps_.launch();
    steps_.drain();
  }

  void collect(int hosts) { host_.collect_into(shards_.inputs(round_, 0, hosts), results_); }

  void reduce_scatter() {
    const int64_t width = c_.chosen.wire.width;
    std::byte* const partial = host_.buffer(kPartials);
    std::byte* const received = host_.buffer(kReceived);
    const Partials::Operand both[] = {{partial, Partials::kPartial},
                                      {received, Partials::kPartial}};
    host_.reduce(shards_.inputs(round_, 0, hosts_), partials_, partial);
    for (int distance = longest_distance(); distance > 0; distance /= 2) {
      const int hosts = std::min(distance, hosts_ - distance);
      steps_.send(distance, partial + starts_[distance] * width, count(distance, hosts) * width);
      steps_.receive(-distance, received, count(0, hosts) * width);
      step();
      if (distance > 1) partials_.add(both, count(0, hosts), partial);
    }
    partials_.finish(both, count(0, 1), partial, results_);
  }

  // A binomial tree, in which a host passes on the upper half of what it has.
  void scatter() {
    const int depth = (host_.index - shards_.root_host() + hosts_) % hosts_;
    if (depth == 0) collect(hosts_);
    for (int distance = longest_distance(); distance > 0; distance /= 2) {
      if (depth % (2 * distance) == distance) {
        steps_.receive(-distance, results_,
                       count(0, std::min(distance, hosts_ - depth)) * c_.width);
      } else if (depth % (2 * distance) == 0 && depth + distance < hosts_) {
        steps_.send(distance, results_ + starts_[distance] * c_.width,
                    count(distance, std::min(distance, hosts_ - depth - distance)) * c_.width);
      }
      step();
    }
  }

  void all_gather() {
    const auto lacks = [&](int shift) {
      return c_.call.operation != Operation::kBroadcast ||
             shards_.are_wanted_on(host_.after(shift));
    };
    for (int distance = 1; distance < hosts_; distance *= 2) {
      const int hosts = std::min(distance, hosts_ - distance);
      if (lacks(-distance)) steps_.send(-distance, results_, count(0, hosts) * c_.width);
      if (lacks(0)) {
        steps_.receive(distance, results_ + starts_[distance] * c_.width,
                       count(distance, hosts) * c_.width);
      }
      step();
    }
  }

  const Collective& c_;
  Host host_{c_};
  const int hosts_ = host_.topology.hosts();
  const Shards shards_{c_, host_};
  const Partials partials_{c_.facts, c_.chosen.wire, c_.kernels, host_.buffer(kSpare)};
  NetworkSteps steps_{c_, host_};
  std::byte* const results_ = host_.buffer(kResults);
  int64_t round_ = 0;
  std::vector<int64_t> starts_ = std::vector<int64_t>(hosts_ + 1);  // Of each host's slice.
};

}  // namespace

void two_level_bruck(const Collective& c) {
  BruckExchange(c).run();
}

}  // namespace densecoll
