// Makes and ends communicators, and carries their messages.

#include "nccl_comm.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <span>

#include "doorbell.h"
#include "runtime.h"

using namespace mockgpu;
using std::string, std::to_string;

namespace {

// Until the ranks have met, they do not know each other's doorbells, and look this often.
constexpr std::chrono::milliseconds kFirstMeetingPoll(1);
// What the statistics say that a communicator holds.
constexpr uint64_t kSuspendableBytes = 32 << 20, kPersistentBytes = 2 << 20;

// Those that have not been destroyed or aborted, the oldest first.
auto& communicators = *new std::vector<ncclComm*>;

ncclResult_t join(Lock& lock, ncclComm_t* made, const string& folder, int size, int rank,
                  int device) {
  mkdir(folder.c_str(), 0700);
  ncclComm& comm = *(*made = new ncclComm(folder, rank, size, device));
  communicators.push_back(&comm);
  const char* const host = getenv("NCCL_HOSTID");
  const string gpu = to_string(visible_devices()[device]) + " " + (host ? host : "");
  std::set<string> gpus;
  const auto texts = comm.exchange(lock, "init", to_string(own_doorbell()) + " " + gpu);
  if (comm.aborted) return ncclInternalError;
  for (const string& text : texts) {
    comm.doorbells.push_back(stoi(text));
    gpus.insert(text.substr(text.find(' ')));
  }
  return std::ssize(gpus) == size ? ncclSuccess : ncclInvalidUsage;
}

ncclResult_t join_child(Lock& lock, const ncclComm& parent, ncclComm_t* made, const string& name,
                        const std::vector<int>& members) {
  const int rank = std::ranges::find(members, parent.rank) - members.begin();
  return join(lock, made, parent.folder + "/" + name, members.size(), rank, parent.device);
}

void await_kernels(Lock& lock, const ncclComm& comm) {
  settle();
  wait_until(lock, [&] { return comm.aborted || comm.ended == comm.queued; });
}

// An abort frees device memory, which waits for any kernel that is running there.
void await_other_communicators(Lock& lock, int device) {
  wait_until(lock, [&] {
    settle();
    return std::ranges::none_of(communicators, [&](const ncclComm* other) {
      return other->device == device && other->is_running;
    });
  });
}

std::span<ncclComm*> chosen(bool newest_only) {
  const std::span all(communicators);
  return newest_only && !all.empty() ? all.last(1) : all;
}

}  // namespace

bool mockgpu::exists(const string& path) {
  return access(path.c_str(), F_OK) == 0;
}

string mockgpu::take_file(const string& path) {
  const int file = open(path.c_str(), O_RDONLY | O_CLOEXEC);
  string bytes(std::max<off_t>(lseek(file, 0, SEEK_END), 0), 0);
  for (size_t done = 0; done < bytes.size();) {
    const ssize_t more = pread(file, &bytes[done], bytes.size() - done, done);
    if (more <= 0) break;
    done += more;
  }
  close(file);
  unlink(path.c_str());
  return bytes;
}

string ncclComm::next_to(const string& topic, int peer) {
  const string name = topic + "." + to_string(rank) + "." + to_string(peer);
  return folder + "/" + name + "." + to_string(sent[name]++);
}

string ncclComm::next_from(const string& topic, int peer) {
  const string name = topic + "." + to_string(peer) + "." + to_string(rank);
  return folder + "/" + name + "." + to_string(got[name]++);
}

void ncclComm::post(const string& path, std::string_view bytes, int peer) const {
  const string draft = path + "~";
  const int file = open(draft.c_str(), O_WRONLY | O_CREAT | O_CLOEXEC, 0600);
  for (ssize_t done; !bytes.empty() && (done = write(file, bytes.data(), bytes.size())) > 0;) {
    bytes.remove_prefix(done);
  }
  close(file);
  if (!bytes.empty() || rename(draft.c_str(), path.c_str()) != 0) fault("cannot write " + path);
  if (!doorbells.empty()) ring(doorbells[peer]);
}

void ncclComm::await_file(Lock& lock, const string& path) const {
  const auto is_over = [&] { return aborted || exists(path); };
  if (!doorbells.empty()) return wait_until(lock, is_over);
  while (!is_over()) {
    lock.unlock();
    sleep_until_rung(rings(), now() + kFirstMeetingPoll);
    lock.lock();
  }
}

std::vector<string> ncclComm::exchange(Lock& lock, const string& topic, const string& text) {
  for (int peer = 0; peer < size; ++peer) post(next_to(topic, peer), text, peer);
  std::vector<string> texts;
  for (int peer = 0; peer < size; ++peer) {
    const string path = next_from(topic, peer);
    await_file(lock, path);
    texts.push_back(aborted ? "" : take_file(path));
  }
  return texts;
}

extern "C" {

void mockgpu_fail_nccl(bool newest_only) {
  const Lock lock(machine().mutex);
  for (ncclComm* comm : chosen(newest_only)) comm->error = ncclRemoteError;
}

void mockgpu_hang_nccl(bool newest_only) {
  const Lock lock(machine().mutex);
  for (ncclComm* comm : chosen(newest_only)) comm->hangs = true;
}

const char* ncclGetErrorString(ncclResult_t result) {
  if (result == ncclRemoteError) return "remote process exited or there was a network error";
  return strdup(("mock NCCL error " + to_string(result)).c_str());
}

const char* ncclGetLastError(ncclComm_t) {
  return "";
}

ncclResult_t ncclGetVersion(int* version) {
  *version = NCCL_VERSION_CODE;
  return ncclSuccess;
}

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  const Call call;
  *id = {};
  snprintf(id->internal, sizeof *id, "%s/nccl-XXXXXX", shared_folder().c_str());
  return mkdtemp(id->internal) ? ncclSuccess : ncclSystemError;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int size, ncclUniqueId id, int rank,
                                    ncclConfig_t*) {
  Call call;
  log_call({"Init", static_cast<size_t>(size)});
  return join(call, comm, id.internal, size, rank, current_device());
}

ncclResult_t ncclCommInitRank(ncclComm_t* comm, int size, ncclUniqueId id, int rank) {
  return ncclCommInitRankConfig(comm, size, id, rank, nullptr);
}

ncclResult_t ncclCommInitRankScalable(ncclComm_t* comm, int size, int rank, int, ncclUniqueId* ids,
                                      ncclConfig_t* config) {
  return ncclCommInitRankConfig(comm, size, ids[0], rank, config);
}

ncclResult_t ncclCommSplit(ncclComm_t comm, int color, int key, ncclComm_t* made, ncclConfig_t*) {
  Call call;
  const auto texts = comm->exchange(call, "split", to_string(color) + " " + to_string(key));
  const string name = "child" + to_string(comm->children++) + "." + to_string(color);
  *made = nullptr;
  if (color == NCCL_SPLIT_NOCOLOR || comm->aborted) return ncclSuccess;
  std::vector<int> members;
  for (int rank = 0; rank < comm->size; ++rank) {
    if (stoi(texts[rank]) == color) members.push_back(rank);
  }
  std::ranges::stable_sort(
      members, {}, [&](int rank) { return stoi(texts[rank].substr(texts[rank].find(' '))); });
  log_call({"Init", members.size()});
  return join_child(call, *comm, made, name, members);
}

ncclResult_t ncclCommShrink(ncclComm_t comm, int* excluded, int size, ncclComm_t* made,
                            ncclConfig_t*, int) {
  Call call;
  std::vector<int> members;
  for (int rank = 0; rank < comm->size; ++rank) {
    if (std::count(excluded, excluded + size, rank) == 0) members.push_back(rank);
  }
  log_call({"Shrink", members.size()});
  return join_child(call, *comm, made, "child" + to_string(comm->children++), members);
}

ncclResult_t ncclCommFinalize(ncclComm_t comm) {
  Call call;
  await_kernels(call, *comm);
  return ncclSuccess;
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) {
  Call call;
  log_call({"Destroy", static_cast<size_t>(comm->size)});
  await_kernels(call, *comm);
  std::erase(communicators, comm);
  return ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
  Call call;
  log_call({"Abort", static_cast<size_t>(comm->size)});
  comm->aborted = true;
  std::erase(communicators, comm);
  ring();
  at_group_end(call, [comm](Lock& lock) { await_other_communicators(lock, comm->device); });
  return ncclSuccess;
}

ncclResult_t ncclCommRevoke(ncclComm_t comm, int) {
  const Call call;
  comm->aborted = true;
  ring();
  return ncclSuccess;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* error) {
  const Lock lock(machine().mutex);
  *error = comm->error;
  return ncclSuccess;
}

ncclResult_t ncclCommCount(const ncclComm_t comm, int* size) {
  const Call call;
  *size = comm->size;
  return ncclSuccess;
}

ncclResult_t ncclCommUserRank(const ncclComm_t comm, int* rank) {
  const Call call;
  *rank = comm->rank;
  return ncclSuccess;
}

ncclResult_t ncclCommCuDevice(const ncclComm_t comm, int* device) {
  *device = comm->device;
  return ncclSuccess;
}

#ifdef NCCL_SUSPEND_MEM
ncclResult_t ncclCommSuspend(ncclComm_t comm, int) {
  Call call;
  await_kernels(call, *comm);
  return std::exchange(comm->suspended, true) ? ncclInvalidUsage : ncclSuccess;
}

ncclResult_t ncclCommResume(ncclComm_t comm) {
  const Call call;
  return std::exchange(comm->suspended, false) ? ncclSuccess : ncclInvalidUsage;
}

ncclResult_t ncclCommMemStats(ncclComm_t comm, ncclCommMemStat_t statistic, uint64_t* value) {
  const Call call;
  *value = statistic == ncclStatGpuMemSuspended ? comm->suspended
           : statistic == ncclStatGpuMemSuspend ? kSuspendableBytes
           : statistic == ncclStatGpuMemPersist ? kPersistentBytes
                                                : kSuspendableBytes + kPersistentBytes;
  return ncclSuccess;
}
#endif

ncclResult_t ncclMemAlloc(void** data, size_t bytes) {
  return cudaMalloc(data, bytes) ? ncclUnhandledCudaError : ncclSuccess;
}

ncclResult_t ncclMemFree(void* data) {
  return cudaFree(data) ? ncclUnhandledCudaError : ncclSuccess;
}

ncclResult_t ncclCommRegister(const ncclComm_t, void* data, size_t, void** handle) {
  const Call call;
  *handle = data;
  return ncclSuccess;
}

ncclResult_t ncclCommDeregister(const ncclComm_t, void*) {
  const Call call;
  return ncclSuccess;
}

ncclResult_t ncclCommWindowRegister(ncclComm_t, void*, size_t, ncclWindow_t* window, int) {
  const Call call;
  *window = nullptr;
  return ncclSuccess;
}

ncclResult_t ncclCommWindowDeregister(ncclComm_t, ncclWindow_t) {
  const Call call;
  return ncclSuccess;
}

ncclResult_t ncclRedOpCreatePreMulSum(ncclRedOp_t* op, void* scalar, ncclDataType_t type,
                                      ncclScalarResidence_t residence, ncclComm_t comm) {
  const Call call;
  *op = static_cast<ncclRedOp_t>(ncclNumOps + comm->reductions.size());
  const bool on_device = residence == ncclScalarDevice;
  comm->reductions.push_back(
      {ncclSum, true, on_device ? 0 : scalar_at(scalar, type), on_device ? scalar : nullptr});
  return ncclSuccess;
}

ncclResult_t ncclRedOpDestroy(ncclRedOp_t, ncclComm_t) {
  const Call call;
  return ncclSuccess;
}

}  // extern "C"
