#include "transport/mpi/departures.h"

#include <mutex>
#include <vector>

#include "transport/backoff.h"

namespace densecoll::mpi {
namespace {

// Never destroyed, since it is used while the process exits.
struct Departures {
  std::mutex mutex;
  std::vector<std::function<Departure()>> unfinished;

  static Departures& get() {
    static Departures* const departures = new Departures;
    return *departures;
  }
};

}  // namespace

void add_departure(std::function<Departure()> advance) {
  const std::lock_guard lock(Departures::get().mutex);
  Departures::get().unfinished.push_back(std::move(advance));
}

bool sweep_departures() {
  const std::lock_guard lock(Departures::get().mutex);
  bool under_way = false;
  std::erase_if(Departures::get().unfinished, [&](const auto& advance) {
    const Departure state = advance();
    under_way = under_way || state == Departure::kUnderWay;
    return state == Departure::kComplete;
  });
  return !under_way;
}

void await_departures() {
  Backoff backoff(std::chrono::milliseconds(2));
  while (!sweep_departures() && backoff.pause() < kLeavingTimeout) {
  }
}

}  // namespace densecoll::mpi
