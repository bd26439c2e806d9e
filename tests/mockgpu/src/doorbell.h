#pragma once

// Each process has a doorbell, on which its waiting threads sleep. Any thread of any process of
// the run may ring it. Processes can share one, which costs only a needless wake-up.

#include "machine.h"

namespace mockgpu {

int own_doorbell();
void ring(int doorbell = own_doorbell());

// How often this process's doorbell has rung.
uint32_t rings();

// Returns once rings() is no longer `seen`, or at the deadline, or for no reason.
void sleep_until_rung(uint32_t seen, Time deadline);

}  // namespace mockgpu
