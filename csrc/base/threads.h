#pragma once

#include <dlfcn.h>
#include <pthread.h>

#include <stdexcept>
#include <system_error>
#include <thread>

namespace densecoll {

// A thread could not start. Callers put "rank 3 " in front of the message.
struct ThreadShortage : std::runtime_error {
  ThreadShortage()
      : std::runtime_error(
            "could not start a thread. The process has reached its limit of threads, or of memory "
            "for their stacks: see ulimit -u, ulimit -v and the cgroup's pids.max.") {}
};

// A CUDA-aware MPI asks the CUDA runtime about every buffer, even the host's. On a thread with no
// context, that makes one on GPU 0. So a new thread takes its creator's, if there is one.
class CudaContext {
 public:
  CudaContext() { call("cuCtxGetCurrent", &context_); }
  void make_current() const {
    if (context_) call("cuCtxSetCurrent", context_);
  }

 private:
  static void call(const char* name, void* argument) {
    void* const driver = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
    if (driver) reinterpret_cast<int (*)(void*)>(dlsym(driver, name))(argument);
  }

  void* context_ = nullptr;
};

// Starts a thread under a name of at most 15 characters, or throws ThreadShortage.
template <class Body>
std::thread start_thread(const char* name, Body body) {
  try {
    return std::thread([name, context = CudaContext(), body = std::move(body)]() mutable {
      pthread_setname_np(pthread_self(), name);
      context.make_current();
      body();
    });
  } catch (const std::system_error&) {
    throw ThreadShortage();
  }
}

// Starts a detached thread that the caller can do without. Returns whether it started.
template <class Body>
bool try_thread(const char* name, Body body) {
  try {
    start_thread(name, std::move(body)).detach();
    return true;
  } catch (const ThreadShortage&) {
    return false;
  }
}

}  // namespace densecoll
