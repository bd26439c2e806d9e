// Stands in front of MPI, as a profiler does, and checks the device buffers that MPI is given. A
// CUDA-aware MPI fails on a bad one only when it happens to choose CUDA IPC.
//
// It is a library of its own, which mockgpu.watch_mpi() loads. Every handle fits in a word, under
// MPICH's ABI and Open MPI's.

#include <dlfcn.h>

#include <cstdint>
#include <mutex>
#include <set>
#include <string>
#include <utility>

extern "C" bool mockgpu_check_mpi_buffer(const char* call, const void* data, size_t bytes);

namespace {

using Word = void*;
using Request = uint32_t;  // The low half of a handle tells requests apart under both ABIs.

// The requests for device memory that MPI_Test has not seen to end.
std::mutex& mutex = *new std::mutex;
auto& pending = *new std::set<Request>;

template <class... Arguments>
int call_mpi(const char* name, Arguments... arguments) {
  const std::string real = std::string("P") + name;
  return reinterpret_cast<int (*)(Arguments...)>(dlsym(RTLD_DEFAULT, real.c_str()))(arguments...);
}

// Returns whether the buffer is on the device. It holds at least that many elements.
bool check(const char* name, const void* data, int count, Word type) {
  int width = 0;
  call_mpi("MPI_Type_size", type, &width);
  return mockgpu_check_mpi_buffer(name, data, static_cast<size_t>(count) * width);
}

int begin_message(const char* name, void* data, int count, Word type, int peer, int tag, Word comm,
                  Request* request) {
  const bool on_device = check(name, data, count, type);
  const int status = call_mpi(name, data, count, type, peer, tag, comm, request);
  const std::lock_guard lock(mutex);
  if (on_device) pending.insert(*request);
  return status;
}

}  // namespace

extern "C" {

size_t mockgpu_take_mpi_requests() {
  const std::lock_guard lock(mutex);
  return std::exchange(pending, {}).size();
}

int MPI_Isend(void* data, int count, Word type, int peer, int tag, Word comm, Request* request) {
  return begin_message(__func__, data, count, type, peer, tag, comm, request);
}

int MPI_Issend(void* data, int count, Word type, int peer, int tag, Word comm, Request* request) {
  return begin_message(__func__, data, count, type, peer, tag, comm, request);
}

int MPI_Irecv(void* data, int count, Word type, int peer, int tag, Word comm, Request* request) {
  return begin_message(__func__, data, count, type, peer, tag, comm, request);
}

int MPI_Test(Request* request, int* done, void* status) {
  static const auto real = reinterpret_cast<decltype(&MPI_Test)>(dlsym(RTLD_DEFAULT, "PMPI_Test"));
  const Request handle = *request;
  const int code = real(request, done, status);
  const std::lock_guard lock(mutex);
  if (*done) pending.erase(handle);
  return code;
}

int MPI_Bcast(void* data, int count, Word type, int root, Word comm) {
  check(__func__, data, count, type);
  return call_mpi(__func__, data, count, type, root, comm);
}

int MPI_Allgather(void* input, int input_count, Word input_type, void* output, int count, Word type,
                  Word comm) {
  int size = 0;
  call_mpi("MPI_Comm_size", comm, &size);
  check(__func__, input, count, type);
  check(__func__, output, count * size, type);
  return call_mpi(__func__, input, input_count, input_type, output, count, type, comm);
}

int MPI_Allreduce(void* input, void* output, int count, Word type, Word op, Word comm) {
  for (void* data : {input, output}) check(__func__, data, count, type);
  return call_mpi(__func__, input, output, count, type, op, comm);
}

int MPI_Reduce(void* input, void* output, int count, Word type, Word op, int root, Word comm) {
  for (void* data : {input, output}) check(__func__, data, count, type);
  return call_mpi(__func__, input, output, count, type, op, root, comm);
}

int MPI_Reduce_scatter(void* input, void* output, int* counts, Word type, Word op, Word comm) {
  for (void* data : {input, output}) check(__func__, data, 0, type);
  return call_mpi(__func__, input, output, counts, type, op, comm);
}

int MPI_Reduce_scatter_block(void* input, void* output, int count, Word type, Word op, Word comm) {
  for (void* data : {input, output}) check(__func__, data, count, type);
  return call_mpi(__func__, input, output, count, type, op, comm);
}

}  // extern "C"
