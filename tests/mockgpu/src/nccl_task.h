#pragma once

#include "nccl_comm.h"

namespace mockgpu {

// One collective, send or receive, as a part of a group's kernel.
struct Task {
  enum Kind { kAllReduce, kReduceScatter, kReduce, kAllGather, kBroadcast, kSend, kRecv };

  bool is_message() const { return kind >= kSend; }
  bool reduces() const { return kind <= kReduce; }
  size_t bytes() const { return count * width_of(type); }

  // What the task reads and writes.
  Accesses footprint() const;
  // NCCL works in place only at this rank's own offset.
  bool overlaps_itself() const;

  // Names the files, as the kernel is queued. A name says what the call is, and how many
  // collectives its group has, so calls that differ never meet.
  void address(size_t collectives);
  // Does what can be done now, and says whether the task has ended.
  bool advance(Accesses& accesses);

  Kind kind;
  std::string name;
  ncclComm* comm;
  Stream* stream;
  const char* input;
  char* output;
  size_t count;
  ncclDataType_t type;
  int peer;  // The root, in a collective that has one.
  Reduction reduction;

  std::vector<std::string> outgoing = {}, incoming = {};
  bool has_posted = false, has_ended = false;

 private:
  size_t input_bytes() const;
  size_t output_bytes() const;
  void post(Accesses& accesses) const;
  void deliver(std::vector<std::string> parts, Accesses& accesses) const;
};

}  // namespace mockgpu
