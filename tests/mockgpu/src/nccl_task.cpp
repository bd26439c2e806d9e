#include "nccl_task.h"

#include <algorithm>
#include <cstring>

#include "doorbell.h"

namespace mockgpu {

using std::string, std::to_string;

size_t Task::input_bytes() const {
  if (kind == kRecv || (kind == kBroadcast && peer != comm->rank)) return 0;
  return bytes() * (kind == kReduceScatter ? comm->size : 1);
}

size_t Task::output_bytes() const {
  if (kind == kSend || (kind == kReduce && peer != comm->rank)) return 0;
  if (kind == kBroadcast && peer == comm->rank && input == output) return 0;
  return bytes() * (kind == kAllGather ? comm->size : 1);
}

Accesses Task::footprint() const {
  Accesses accesses;
  accesses.note(address_of(input), input_bytes(), false);
  accesses.note(address_of(output), output_bytes(), true);
  return accesses;
}

bool Task::overlaps_itself() const {
  if (input_bytes() == 0 || output_bytes() == 0) return false;
  if (input + input_bytes() <= output || output + output_bytes() <= input) return false;
  const size_t own = comm->rank * bytes();
  return input + (kind == kReduceScatter ? own : 0) != output + (kind == kAllGather ? own : 0);
}

void Task::address(size_t collectives) {
  string what = "=" + to_string(bytes());
  if (kind == kSend) return outgoing.push_back(comm->next_to("message", peer) + what);
  if (kind == kRecv) return incoming.push_back(comm->next_from("message", peer) + what);
  what += name + to_string(peer) + "of" + to_string(collectives);
  if (reduces()) what += "." + to_string(type) + "." + to_string(reduction.op);
  if (reduction.is_scaled) what += "scaled";
  for (int rank = 0; rank < comm->size; ++rank) {
    outgoing.push_back(comm->next_to("collective", rank) + what);
    incoming.push_back(comm->next_from("collective", rank) + what);
  }
}

// Each rank writes to every other, if only nothing, so no collective ends before all have begun.
void Task::post(Accesses& accesses) const {
  double factor = reduction.factor;
  if (const void* const scalar = reduction.factor_on_device) {
    const char* const data = accesses.touch(scalar, width_of(type), false, name);
    if (data) factor = scalar_at(data, type);
  }
  for (int to = 0; to < std::ssize(outgoing); ++to) {
    string part;
    if (input_bytes() > 0 && (kind != kReduce || to == peer)) {
      const char* const from = input + (kind == kReduceScatter ? to * bytes() : 0);
      const char* const data = accesses.touch(from, bytes(), false, name);
      part = data ? string(data, bytes()) : string(bytes(), 0);
    }
    if (reduction.is_scaled) scale(part, type, factor);
    comm->post(outgoing[to], part, kind == kSend ? peer : to);
  }
}

void Task::deliver(std::vector<string> parts, Accesses& accesses) const {
  if (output_bytes() == 0) return;
  if (reduces()) {
    char* const to = accesses.touch(output, bytes(), true, name);
    if (to) reduce(parts, type, reduction.op, to);
    return;
  }
  if (kind == kBroadcast) parts = {parts[peer]};
  for (int i = 0; i < std::ssize(parts); ++i) {
    char* const place = output + i * bytes();
    // NCCL does not write what is in place already.
    if (kind == kAllGather && i == comm->rank && place == input) continue;
    char* const to = accesses.touch(place, bytes(), true, name);
    if (to) memcpy(to, parts[i].data(), bytes());
  }
}

bool Task::advance(Accesses& accesses) {
  if (has_ended) return true;
  if (!std::exchange(has_posted, true)) post(accesses);
  if (kind == kSend) return has_ended = !exists(outgoing[0]);
  if (!std::ranges::all_of(incoming, exists)) return false;
  std::vector<string> parts;
  for (const string& path : incoming) parts.push_back(take_file(path));
  if (kind == kRecv) ring(comm->doorbells[peer]);
  deliver(std::move(parts), accesses);
  return has_ended = true;
}

}  // namespace mockgpu
