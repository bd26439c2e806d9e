// NCCL's calls that move data, their groups, and the log of them.

#include <algorithm>

#include "nccl_task.h"

namespace mockgpu {
namespace {

using std::string, std::to_string;

constexpr size_t kLongestLog = 1 << 16;
auto& call_log = *new std::deque<std::pair<Logged, uint64_t>>;
uint64_t last_launch = 0;
bool skips = false;

struct Group {
  int depth = 0;
  uint64_t launch = 0;  // Its number in the log, once it has a call.
  std::vector<Task> tasks;
  std::vector<std::function<void(Lock&)>> deferred;
};
Group& group() {
  static thread_local Group* const own = new Group;
  return *own;
}

// The first use of a link, and the first collective, block the host until the peers make theirs.
void connect(Lock& lock, const std::vector<Task>& tasks) {
  std::vector<std::pair<ncclComm*, string>> awaited;
  for (const Task& task : tasks) {
    ncclComm& comm = *task.comm;
    if (!task.is_message()) {
      if (comm.connected.insert("all").second) comm.exchange(lock, "connect");
      continue;
    }
    const bool sends = task.kind == Task::kSend;
    const string own = sends ? "sender" : "receiver", other = sends ? "receiver" : "sender";
    if (!comm.connected.insert(own + to_string(task.peer)).second) continue;
    comm.post(comm.next_to(own, task.peer), "", task.peer);
    awaited.emplace_back(&comm, comm.next_from(other, task.peer));
  }
  for (const auto& [comm, path] : awaited) comm->await_file(lock, path);
}

// NCCL skips a message to this rank itself that is in place already.
bool is_in_place(const Task& send, const Task& receive) {
  return send.kind == Task::kSend && receive.kind == Task::kRecv && send.input == receive.output &&
         send.peer == send.comm->rank && receive.peer == send.peer;
}

// The tasks of a group run in any order, so none may write what another uses.
void check_independent(const std::vector<Task>& tasks) {
  if (tasks.size() < 2) return;
  std::vector<Accesses> footprints;
  for (const Task& task : tasks) footprints.push_back(task.footprint());
  for (size_t i = 0; i < tasks.size(); ++i) {
    for (size_t j = 0; j < i; ++j) {
      if (!footprints[i].conflicts_with(footprints[j])) continue;
      if (is_in_place(tasks[i], tasks[j]) || is_in_place(tasks[j], tasks[i])) continue;
      return fault("race between " + tasks[j].name + " and " + tasks[i].name + " in one group");
    }
  }
}

Step start_kernel(std::vector<Task> tasks) {
  ncclComm* const comm = tasks[0].comm;
  const size_t collectives = std::ranges::count(tasks, false, &Task::is_message);
  for (Task& task : tasks) task.address(collectives);
  return [comm, tasks = std::move(tasks), ticket = comm->queued++](Accesses& accesses) mutable {
    if (!comm->aborted) {
      if (comm->ended != ticket) return false;
      comm->is_running = true;
      if (comm->hangs) return false;
      bool have_ended = true;
      for (Task& task : tasks) have_ended &= task.advance(accesses);
      if (!have_ended) return false;
    }
    comm->is_running = false;
    ++comm->ended;
    return true;
  };
}

// A communicator's tasks make one kernel, which all of their streams wait for.
void launch(const std::vector<Task>& tasks) {
  Stream& first = *tasks[0].stream;
  for (const Task& task : tasks) first.clock.merge(task.stream->clock);
  count("nccl launches");
  enqueue(first, tasks[0].name, [tasks] { return start_kernel(tasks); });
  for (const Task& task : tasks) task.stream->clock.merge(first.clock);
}

void end_group(Lock& lock) {
  Group ended = std::exchange(group(), {});
  check_independent(ended.tasks);
  connect(lock, ended.tasks);
  for (auto& rest = ended.tasks; !rest.empty();) {
    const ncclComm* const comm = rest[0].comm;
    const auto others =
        std::ranges::stable_partition(rest, [&](const Task& task) { return task.comm == comm; });
    launch({rest.begin(), others.begin()});
    rest.erase(rest.begin(), others.begin());
  }
  for (const auto& action : ended.deferred) action(lock);
}

// NCCL averages floating types by multiplying each input by the rounded reciprocal.
Reduction reduction_for(const ncclComm& comm, ncclRedOp_t op, ncclDataType_t type) {
  if (op >= ncclNumOps) return comm.reductions.at(op - ncclNumOps);
  if (op == ncclAvg && is_floating(type)) return {ncclSum, true, 1.0 / comm.size};
  return {op};
}

// One call of the API, which counts once however many tasks it makes.
class DataCall {
 public:
  DataCall(const char* name, size_t count, ncclDataType_t type, int peer, ncclComm* comm,
           cudaStream_t stream)
      : name_("nccl" + string(name)),
        call_(name_),
        count_(count),
        type_(type),
        comm_(*comm),
        stream_(stream_on(comm->device, stream)) {
    if (stream_.device != comm->device) {
      fault(name_ + " on another device's stream");
      result_ = ncclUnhandledCudaError;
    } else if (comm->suspended) {
      fault(name_ + " on a suspended communicator");
      result_ = ncclInvalidUsage;
    } else if (peer < -1 || peer >= comm->size || comm->aborted) {
      result_ = ncclInvalidArgument;
    } else {
      log_call({name, count, type, peer, address_of(stream)});
      mockgpu::count("nccl bytes", bytes());
    }
  }

  size_t bytes() const { return count_ * width_of(type_); }

  ncclResult_t collective(Task::Kind kind, const void* input, void* output, int root = 0,
                          ncclRedOp_t op = ncclSum) {
    if (count_ > 0) add(kind, input, output, root, op);
    return end();
  }

  // `block` counts this call's bytes from the start of the buffer.
  void send(const void* input, int block, int peer) {
    add(Task::kSend, static_cast<const char*>(input) + block * bytes(), nullptr, peer, ncclSum);
  }
  void receive(void* output, int block, int peer) {
    add(Task::kRecv, nullptr, static_cast<char*>(output) + block * bytes(), peer, ncclSum);
  }

  ncclResult_t end() {
    if (group().depth == 0) end_group(call_);
    return result_;
  }

 private:
  void add(Task::Kind kind, const void* input, void* output, int peer, ncclRedOp_t op) {
    if (result_ != ncclSuccess || skips) return;
    const Task& task = group().tasks.emplace_back(
        Task{kind, name_, &comm_, &stream_, static_cast<const char*>(input),
             static_cast<char*>(output), count_, type_, peer, reduction_for(comm_, op, type_)});
    if (task.reduces() && (address_of(input) | address_of(output)) % width_of(type_) != 0) {
      fault(name_ + " of misaligned elements");
    }
    if (task.overlaps_itself()) fault(name_ + " of buffers that overlap, and are not in place");
  }

  const string name_;
  Call call_;
  const size_t count_;
  const ncclDataType_t type_;
  ncclComm& comm_;
  Stream& stream_;
  ncclResult_t result_ = ncclSuccess;
};

constexpr int kNoPeer = -1;

}  // namespace

void log_call(const Logged& call) {
  const bool is_grouped = call.type >= 0;
  if (is_grouped && group().launch == 0) group().launch = ++last_launch;
  call_log.emplace_back(call, is_grouped ? group().launch : ++last_launch);
  if (call_log.size() > kLongestLog) call_log.pop_front();
}

void at_group_end(Lock& lock, std::function<void(Lock&)> action) {
  if (group().depth == 0) return action(lock);
  group().deferred.push_back(std::move(action));
}

extern "C" {

const char* mockgpu_take_nccl_calls() {
  const Lock lock(machine().mutex);
  string text;
  for (const auto& [call, launch] : std::exchange(call_log, {})) {
    text += call.name + (" " + to_string(call.count)) + " " + to_string(call.type) + " " +
            to_string(call.peer) + " " + to_string(call.stream) + " " + to_string(launch) + "\n";
  }
  return returned(text);
}

void mockgpu_skip_nccl(bool on) {
  const Lock lock(machine().mutex);
  skips = on;
}

ncclResult_t ncclGroupStart() {
  const Call call;
  ++group().depth;
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
  Call call;
  if (group().depth == 0) return ncclInvalidUsage;
  if (--group().depth == 0) end_group(call);
  return ncclSuccess;
}

ncclResult_t ncclAllReduce(const void* input, void* output, size_t count, ncclDataType_t type,
                           ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  DataCall call("AllReduce", count, type, kNoPeer, comm, stream);
  return call.collective(Task::kAllReduce, input, output, 0, op);
}

ncclResult_t ncclReduceScatter(const void* input, void* output, size_t count, ncclDataType_t type,
                               ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  DataCall call("ReduceScatter", count, type, kNoPeer, comm, stream);
  return call.collective(Task::kReduceScatter, input, output, 0, op);
}

ncclResult_t ncclReduce(const void* input, void* output, size_t count, ncclDataType_t type,
                        ncclRedOp_t op, int root, ncclComm_t comm, cudaStream_t stream) {
  DataCall call("Reduce", count, type, root, comm, stream);
  return call.collective(Task::kReduce, input, output, root, op);
}

ncclResult_t ncclAllGather(const void* input, void* output, size_t count, ncclDataType_t type,
                           ncclComm_t comm, cudaStream_t stream) {
  DataCall call("AllGather", count, type, kNoPeer, comm, stream);
  return call.collective(Task::kAllGather, input, output);
}

ncclResult_t ncclBroadcast(const void* input, void* output, size_t count, ncclDataType_t type,
                           int root, ncclComm_t comm, cudaStream_t stream) {
  DataCall call("Broadcast", count, type, root, comm, stream);
  return call.collective(Task::kBroadcast, input, output, root);
}

ncclResult_t ncclBcast(void* data, size_t count, ncclDataType_t type, int root, ncclComm_t comm,
                       cudaStream_t stream) {
  return ncclBroadcast(data, data, count, type, root, comm, stream);
}

ncclResult_t ncclSend(const void* input, size_t count, ncclDataType_t type, int peer,
                      ncclComm_t comm, cudaStream_t stream) {
  if (peer < 0) return ncclInvalidArgument;
  DataCall call("Send", count, type, peer, comm, stream);
  call.send(input, 0, peer);
  return call.end();
}

ncclResult_t ncclRecv(void* output, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  if (peer < 0) return ncclInvalidArgument;
  DataCall call("Recv", count, type, peer, comm, stream);
  call.receive(output, 0, peer);
  return call.end();
}

// As in NCCL's enqueue.cc, the last three are sends and receives, and so match a peer's own.

ncclResult_t ncclAlltoAll(const void* input, void* output, size_t count, ncclDataType_t type,
                          ncclComm_t comm, cudaStream_t stream) {
  DataCall call("AlltoAll", count, type, kNoPeer, comm, stream);
  for (int peer = 0; count > 0 && peer < comm->size; ++peer) {
    call.send(input, peer, peer);
    call.receive(output, peer, peer);
  }
  return call.end();
}

ncclResult_t ncclGather(const void* input, void* output, size_t count, ncclDataType_t type,
                        int root, ncclComm_t comm, cudaStream_t stream) {
  DataCall call("Gather", count, type, root, comm, stream);
  if (count == 0) return call.end();
  call.send(input, 0, root);
  for (int peer = 0; comm->rank == root && peer < comm->size; ++peer) {
    call.receive(output, peer, peer);
  }
  return call.end();
}

ncclResult_t ncclScatter(const void* input, void* output, size_t count, ncclDataType_t type,
                         int root, ncclComm_t comm, cudaStream_t stream) {
  DataCall call("Scatter", count, type, root, comm, stream);
  if (count == 0) return call.end();
  for (int peer = 0; comm->rank == root && peer < comm->size; ++peer) call.send(input, peer, peer);
  call.receive(output, 0, root);
  return call.end();
}

}  // extern "C"
}  // namespace mockgpu
