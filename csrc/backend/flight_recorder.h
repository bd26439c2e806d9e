#pragma once

#include <c10/core/ScalarType.h>
#include <c10/util/FunctionRef.h>
#include <c10/util/SmallVector.h>
#include <pthread.h>

#include <memory>
#include <string>
#include <vector>

#include "engine/call.h"

namespace densecoll {

class CallChecker;

// How the log, errors and the flight recorder refer to a group.
struct GroupLabel {
  std::string name;
  std::string id;  // torch's group_name.
  std::string description;
  std::vector<int> global_ranks;
  int rank;
  // The messages so far to each peer, and then from each. Only the recorder touches it.
  std::vector<uint64_t> messages{};
  std::weak_ptr<const CallChecker> checker{};  // Likewise. That of the group's calls on NCCL.

  int global_rank() const { return global_ranks[rank]; }
};

// One call. python/collectives/_monitor/_flight_recorder.py turns it into an entry of torch's.
struct FlightRecord {
  // kUnmatched is a collective on a stream that some rank is not known to have made.
  enum State : uint8_t { kPending, kCompleted, kFailed, kOnStream, kUnmatched, kWithdrawn };

  uint64_t id = 0;
  std::shared_ptr<GroupLabel> group;
  Operation operation{};
  State state = kPending;
  bool on_gpu_route = false;  // The call is numbered apart from the group's calls on the CPU.
  bool even = true;           // All blocks have one count.
  uint64_t sequence = 0;  // Of a message: its number among those from its sender to its receiver.
  int peer = 0;
  c10::ScalarType dtype{};
  c10::SmallVector<int64_t, 5> shape;  // Of the tensor of which each rank has one.
  int64_t input_count = 0;
  int64_t output_count = 0;
  Timeout timeout{};
  pthread_t thread{};
  int64_t created_ns = 0;
  int64_t ended_ns = 0;
};

struct FlightRecords {
  std::vector<FlightRecord> kept;
  uint64_t greatest_overwritten;  // The greatest sequence number of the others, or 0.
};

// The latest calls of the process, as many as TORCH_FR_BUFFER_SIZE says. torch's own recorder is
// private to libtorch, and walks the Python stack for each call. Any thread may call these.
//
// describe() fills in all but the id, the thread and the times. Returns the id, or 0 if the
// recorder is off.
uint64_t begin_flight_record(c10::function_ref<void(FlightRecord&)> describe);
// A call that is withdrawn leaves no record. `sender` is used only for a receive from any rank.
void end_flight_record(uint64_t id, const Failure& failure, int sender);
void set_flight_checker(GroupLabel& group, std::weak_ptr<const CallChecker> checker);
FlightRecords flight_records();

}  // namespace densecoll
