#include "backend/flight_recorder.h"

#include <mutex>
#include <torch/csrc/distributed/c10d/Utils.hpp>

#include "base/process.h"
#include "engine/check/call_checker.h"
#include "engine/p2p/message.h"

namespace densecoll {
namespace {

struct FlightRecorder {
  std::mutex mutex;
  std::vector<FlightRecord> ring = std::vector<FlightRecord>(std::max(
      c10d::getCvarInt({"TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE"}, 2000), 0));
  uint64_t last_id = 0;
  uint64_t greatest_overwritten = 0;

  FlightRecord& slot(uint64_t id) { return ring[id % ring.size()]; }
};

int64_t wall_clock_ns() {
  return std::chrono::nanoseconds(std::chrono::system_clock::now().time_since_epoch()).count();
}

bool is_numbered_message(const FlightRecord& record) {
  return record.operation >= Operation::kSend && record.peer != kAnySource;
}

// The number of the latest message with the record's peer and direction.
uint64_t& last_message(const FlightRecord& record) {
  GroupLabel& group = *record.group;
  const size_t size = group.global_ranks.size();
  group.messages.resize(2 * size);
  return group.messages[record.peer + (record.operation == Operation::kSend ? 0 : size)];
}

bool is_unmatched(const FlightRecord& record) {
  if (record.state != FlightRecord::kOnStream || record.operation >= Operation::kSend) return false;
  const std::shared_ptr<const CallChecker> checker = record.group->checker.lock();
  return checker && record.sequence > checker->matched();
}

}  // namespace

uint64_t begin_flight_record(c10::function_ref<void(FlightRecord&)> describe) {
  FlightRecorder& recorder = process_state<FlightRecorder>();
  if (recorder.ring.empty()) return 0;
  const std::lock_guard lock(recorder.mutex);
  FlightRecord& record = recorder.slot(++recorder.last_id);
  recorder.greatest_overwritten = std::max(recorder.greatest_overwritten, record.sequence);
  describe(record);
  record.id = recorder.last_id;
  record.thread = pthread_self();
  record.created_ns = wall_clock_ns();
  record.ended_ns = 0;
  if (is_numbered_message(record)) record.sequence = ++last_message(record);
  return record.id;
}

void end_flight_record(uint64_t id, const Failure& failure, int sender) {
  if (id == 0) return;
  FlightRecorder& recorder = process_state<FlightRecorder>();
  const std::lock_guard lock(recorder.mutex);
  FlightRecord& record = recorder.slot(id);
  if (record.id != id || record.state == FlightRecord::kWithdrawn) return;
  if (failure && failure->kind == Fault::kWithdrawn) {
    // The other end never counts this message, so the next one takes its number.
    if (is_numbered_message(record) && last_message(record) == record.sequence)
      --last_message(record);
    record.state = FlightRecord::kWithdrawn;
    record.sequence = 0;
  }
  if (record.state != FlightRecord::kPending) return;
  record.state = failure ? FlightRecord::kFailed : FlightRecord::kCompleted;
  record.ended_ns = wall_clock_ns();
  if (record.operation == Operation::kReceive && record.peer == kAnySource &&
      sender != kAnySource) {
    record.peer = sender;
    record.sequence = ++last_message(record);
  }
}

void set_flight_checker(GroupLabel& group, std::weak_ptr<const CallChecker> checker) {
  const std::lock_guard lock(process_state<FlightRecorder>().mutex);
  group.checker = std::move(checker);
}

FlightRecords flight_records() {
  FlightRecorder& recorder = process_state<FlightRecorder>();
  const std::lock_guard lock(recorder.mutex);
  FlightRecords records{{}, recorder.greatest_overwritten};
  const uint64_t count = std::min<uint64_t>(recorder.last_id, recorder.ring.size());
  for (uint64_t id = recorder.last_id - count + 1; id <= recorder.last_id; ++id) {
    const FlightRecord& record = recorder.slot(id);
    if (record.state == FlightRecord::kWithdrawn) continue;
    records.kept.push_back(record);
    if (is_unmatched(record)) records.kept.back().state = FlightRecord::kUnmatched;
  }
  return records;
}

}  // namespace densecoll
