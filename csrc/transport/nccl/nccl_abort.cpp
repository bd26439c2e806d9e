#include "transport/nccl/nccl_abort.h"

#include <future>
#include <mutex>
#include <vector>

#include "base/process.h"
#include "base/threads.h"

namespace densecoll {
namespace {

struct UnfinishedAborts {
  std::mutex mutex;
  std::vector<std::future<void>> all;
};

}  // namespace

void abort_nccl(c10::intrusive_ptr<c10d::Backend> nccl) {
  std::packaged_task<void()> abort([nccl]() mutable { std::exchange(nccl, {})->abort(); });
  std::future<void> done = abort.get_future();
  if (!try_thread("densecoll-abort", std::move(abort))) return nccl->abort();
  if (done.wait_for(std::chrono::seconds(1)) == std::future_status::ready) return done.get();
  UnfinishedAborts& unfinished = process_state<UnfinishedAborts>();
  const std::lock_guard lock(unfinished.mutex);
  unfinished.all.push_back(std::move(done));
}

void await_nccl_aborts() {
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(30);
  UnfinishedAborts& unfinished = process_state<UnfinishedAborts>();
  const std::lock_guard lock(unfinished.mutex);
  for (const std::future<void>& done : unfinished.all) done.wait_until(deadline);
}

}  // namespace densecoll
