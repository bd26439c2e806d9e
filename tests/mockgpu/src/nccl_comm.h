#pragma once

// NCCL between the processes of one host. A message is a file in the communicator's folder.
//
// It is as strict as NCCL can be. Making a communicator waits for all ranks, and a first use blocks
// the host until the peer has made its own. A send ends only when it has been received. Calls that
// do not match hang until an abort. A communicator's groups run in order, whatever their streams.

#include <nccl.h>

#include <set>

#include "streams.h"

namespace mockgpu {

// A reduction's operator, and what each input is first multiplied by.
struct Reduction {
  ncclRedOp_t op = ncclSum;
  bool is_scaled = false;
  double factor = 1;
  const void* factor_on_device = nullptr;
};

}  // namespace mockgpu

struct ncclComm {
  ncclComm(std::string folder, int rank, int size, int device)
      : folder(std::move(folder)), rank(rank), size(size), device(device) {}

  // The file of the next message on a topic, to a peer or from it.
  std::string next_to(const std::string& topic, int peer);
  std::string next_from(const std::string& topic, int peer);

  // Writes a file, and wakes the peer that waits for it.
  void post(const std::string& path, std::string_view bytes, int peer) const;

  // These block the host, until an abort at the latest.
  void await_file(mockgpu::Lock& lock, const std::string& path) const;
  std::vector<std::string> exchange(mockgpu::Lock& lock, const std::string& topic,
                                    const std::string& text = "");

  const std::string folder;
  const int rank, size, device;
  std::vector<int> doorbells;                  // Each rank's, once they have met.
  std::map<std::string, uint64_t> sent, got;   // The messages so far, by topic and peer.
  std::set<std::string> connected;             // The links that have had their first use.
  std::vector<mockgpu::Reduction> reductions;  // From ncclRedOpCreatePreMulSum.
  uint64_t queued = 0, ended = 0;              // Kernels.
  uint64_t children = 0;
  bool is_running = false;  // Whether a kernel has begun and not ended.
  bool aborted = false, suspended = false, hangs = false;
  ncclResult_t error = ncclSuccess;
};

namespace mockgpu {

bool exists(const std::string& path);
std::string take_file(const std::string& path);

// An entry for take_nccl_calls(). Only a call that moves data has a type, and only some a peer.
struct Logged {
  const char* name;
  size_t count;
  int type = -1, peer = -1;
  uintptr_t stream = 0;
};
void log_call(const Logged& call);

// Between ncclGroupStart and ncclGroupEnd, the action waits for the end. Otherwise it runs now.
void at_group_end(Lock& lock, std::function<void(Lock&)> action);

size_t width_of(ncclDataType_t type);
double scalar_at(const void* data, ncclDataType_t type);

// Reduces the ranks' parts, from the last to the first, and rounds to the type at each step.
void reduce(const std::vector<std::string>& parts, ncclDataType_t type, ncclRedOp_t op, char* to);
void scale(std::string& part, ncclDataType_t type, double factor);
bool is_floating(ncclDataType_t type);

}  // namespace mockgpu
