#include "base/process.h"

#include <pthread.h>

namespace densecoll {
namespace {

unsigned forks_so_far = 0;  // Changes only in a new child, which has one thread.
[[maybe_unused]] const int fork_handler = pthread_atfork(nullptr, nullptr, [] { ++forks_so_far; });

}  // namespace

unsigned fork_count() {
  return forks_so_far;
}

}  // namespace densecoll
