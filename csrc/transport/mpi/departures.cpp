#include "transport/mpi/departures.h"

#include <mutex>
#include <vector>

#include "base/backoff.h"
#include "base/process.h"
#include "transport/mpi/communicator.h"

namespace densecoll::mpi {
namespace {

struct Departures {
  std::mutex mutex;
  std::vector<std::function<Departure()>> unfinished;
};

// The time that a notice gets to arrive, once its sender is known to have sent it.
constexpr Timeout kCloseMessageGrace{100};

bool all_complete() {
  auto& [mutex, unfinished] = process_state<Departures>();
  const std::lock_guard lock(mutex);
  return unfinished.empty();
}

}  // namespace

void add_departure(std::function<Departure()> advance) {
  auto& [mutex, unfinished] = process_state<Departures>();
  const std::lock_guard lock(mutex);
  unfinished.push_back(std::move(advance));
}

bool sweep_departures() {
  auto& [mutex, unfinished] = process_state<Departures>();
  const std::lock_guard lock(mutex);
  bool under_way = false;
  std::erase_if(unfinished, [&](const auto& advance) {
    const Departure state = advance();
    under_way = under_way || state == Departure::kUnderWay;
    return state == Departure::kComplete;
  });
  return !under_way;
}

void await_departures() {
  const auto sweep_until = [](Timeout limit, auto done) {
    Backoff backoff(std::chrono::milliseconds(2));
    while (!(sweep_departures() && done()) && backoff.pause() < limit) {
    }
  };
  // MPI_Finalize would wait for the other ranks too, but would not receive their notices. UCX
  // prints a warning for each message that is left.
  sweep_until(kLeavingTimeout, all_ranks_are_finalizing);
  sweep_until(kCloseMessageGrace, all_complete);
}

}  // namespace densecoll::mpi
