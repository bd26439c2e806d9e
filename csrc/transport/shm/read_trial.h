#pragma once

#include "kernels/kernels.h"
#include "transport/host_connection.h"

namespace densecoll::shm {

// Whether a receiver gets a block sooner by having the kernel read the sender's memory than through
// a shared buffer. Between cores that share a cache, two plain copies beat the kernel's one, which
// must pin every page. Between distant cores they lose.
//
// The function is collective, runs while a group is made, and gives the same answer on all ranks.
// The ranks time both ways, unless each has done so for an earlier group.
bool reading_is_faster(HostConnection& connection, const Kernels& kernels, Timeout timeout);

}  // namespace densecoll::shm
