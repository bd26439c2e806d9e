#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>

namespace densecoll::shm {

// Only ever raised, and only by the rank that owns it. It publishes all that the rank wrote, and
// says that it has finished all that it read, before raising it.
using Counter = std::atomic<uint64_t>;
static_assert(Counter::is_always_lock_free);

// Fields that different ranks write, or that are polled at different times, lie this far apart.
// Processors fetch cache lines in pairs.
inline constexpr size_t kApart = 128;

}  // namespace densecoll::shm
