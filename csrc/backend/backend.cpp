#include "backend/backend.h"

#include "backend/routes/nccl_forwarding.h"
#include "backend/tensors.h"
#include "backend/work/work.h"
#include "base/threads.h"
#include "engine/p2p/progress_engine.h"

namespace densecoll {

Backend::Backend(Setup setup)
    : c10d::Backend(setup.cpu->rank(), setup.cpu->size()),
      label_(std::move(setup.label)),
      hosts_(std::move(setup.hosts)),
      sent_to_other_hosts_(setup.cpu->sent_to_other_hosts()),
      cpu_(std::make_shared<HostRoute>(
          Route::Setup{rank_, c10::kCPU, std::string(setup.cpu->capabilities().name), setup.reason,
                       Group::create(rank_, setup.cpu), setup.rules},
          setup.kernels, setup.cores)),
      second_(setup.second ? Group::create(rank_, setup.second) : nullptr),
      hooks_(std::move(setup.hooks)),
      may_use_nccl_(setup.may_use_nccl),
      barrier_gpu_(setup.barrier_gpu),
      checks_calls_(setup.checks_calls),
      timeout_(setup.timeout) {
  watch_->backend = this;
}

// NCCL is left to its own destructor, which knows what can still be done at exit.
Backend::~Backend() {
  if (!cpu_->setup().group->inherited()) {
    const std::lock_guard lock(watch_->mutex);
    watch_->backend = nullptr;
  }
  cpu_->close();
  if (second_) second_->close();
}

void Backend::shutdown() {
  ended_ = true;
  CallChecker* const checker = gpu_checker();
  if (checker) checker->finish();
  cpu_->close();
  if (second_) second_->close();
  if (Route* const gpu = gpu_) gpu->close();
  if (const Failure mismatch = checker ? checker->take_unraised() : std::nullopt) raise(*mismatch);
}

// The GPU's route goes first, since a message that waits for the GPU holds up the host's group.
void Backend::abort() {
  ended_ = true;
  if (Route* const gpu = gpu_) gpu->abort();
  cpu_->abort();
  if (second_) second_->abort();
}

void Backend::setTimeout(Timeout timeout) {
  timeout_ = timeout;
  if (NcclRoute* const route = nccl_route()) route->set_timeout(timeout);
}

uint64_t Backend::getSequenceNumberForGroup() {
  const std::shared_ptr<Group>& first = cpu_->setup().group;
  const Route* const gpu = gpu_;
  const bool counts_apart = gpu && gpu->setup().group != first;
  return first->sequence() + (counts_apart ? gpu->setup().group->sequence() : 0);
}

c10::intrusive_ptr<Backend::Options> Backend::getBackendOptions() {
  return c10::make_intrusive<BackendOptions>(nullptr, timeout_);
}

// Older versions of torch ask once for each device type, with one store, and keep the first answer.
c10::intrusive_ptr<c10d::Backend> Backend::split(const c10::intrusive_ptr<c10d::Store>& store,
                                                 const std::vector<int>& ranks,
                                                 const c10::intrusive_ptr<Options>& options) {
  std::unique_lock lock(mutex_);
  if (auto again = split_.lock(); again && split_store_.lock() == store) return again;
  lock.unlock();
  auto made = hooks_.split(store, ranks, options);
  if (!made) return nullptr;  // This rank is not among them.
  // torch leaves connecting to the backend, since NCCL's own split gives a connected group.
  if (eager_) made->eagerConnectSingleDevice(gpu_.load()->setup().device);
  lock.lock();
  split_store_ = store;
  split_ = made;
  return made;
}

// torch.distributed.distributed_c10d.SHRINK_ABORT
constexpr int kShrinkAbort = 1;

// The ranks that remain make a new host connection, as for a split.
c10::intrusive_ptr<c10d::Backend> Backend::shrink(const std::vector<int64_t>& excluded, int flags,
                                                  const c10::intrusive_ptr<Options>& options) {
  std::vector<int> ranks;
  for (int rank = 0; rank < size_; ++rank) {
    if (std::ranges::find(excluded, rank) == excluded.end()) ranks.push_back(rank);
  }
  TORCH_CHECK_VALUE(std::ssize(ranks) + std::ssize(excluded) == size_ &&
                        std::ranges::find(ranks, rank_) != ranks.end(),
                    "densecoll: rank ", rank_, " asked to shrink a group of ", size_, " by ranks ",
                    c10::IntArrayRef(excluded), ". Only the ranks that remain may call that, and ",
                    "each must name the others once.");
  const auto ours = c10::dynamic_intrusive_pointer_cast<BackendOptions>(options);
  const auto copied =
      c10::make_intrusive<BackendOptions>(ours ? ours->settings : nullptr, timeout_);
  copied->group_name = pg_uid_ + ":shrunk";
  const auto made =
      c10::static_intrusive_pointer_cast<Backend>(hooks_.split(nullptr, ranks, copied));
  Route* const gpu = gpu_;
  NcclRoute* const route = nccl_route();
  // New settings may ask for another route, and a rank may have aborted its own.
  if (may_use_nccl_ && made->all_say(route && !ours && route->can_shrink())) {
    made->choice_ = choice_;
    made->choice_->nccl = route->shrink(excluded, flags, options);
    made->make_gpu_route(route->setup().device);
    made->all_have_chosen_ = true;
    made->choose_route(route->setup().device, {});
    made->nccl_route()->note_connected();
    made->eager_ = eager_.load();
    return made;
  }
  if (gpu && (flags & kShrinkAbort)) gpu->abort();
  if (eager_) made->eagerConnectSingleDevice(gpu->setup().device);
  return made;
}

bool Backend::all_say(bool yes) {
  Tensors all{at::full({1}, yes, at::kBool)};
  c10d::AllreduceOptions options;
  options.reduceOp = c10d::ReduceOp::MIN;
  options.asyncOp = false;
  allreduce(all, options);
  return all[0].item<bool>();
}

c10d::ErrorType Backend::getError() {
  const NcclRoute* const route = nccl_route();
  const Route* const gpu = gpu_;
  c10d::ErrorType error = route ? route->nccl()->getError() : c10d::ErrorType::SUCCESS;
  if (error == c10d::ErrorType::SUCCESS && gpu) error = gpu->error();
  return error != c10d::ErrorType::SUCCESS ? error : cpu_->error();
}

void Backend::refuse(const std::string& prefix, const std::exception& refusal) const {
  raise(prefix + "rank " + std::to_string(rank_) + " " + refusal.what());
}

Call Backend::new_call(Operation operation, c10::Device device) const {
  Call call;
  call.operation = operation;
  call.on_gpu = !device.is_cpu();
  call.group = label_->name;
  call.timeout = timeout_.load() + (call.on_gpu ? extra_timeout_.load() : Timeout{});
  return call;
}

Backend::Handle Backend::launch(Operation operation, c10d::OpType type, const Manner& manner,
                                at::TensorList outputs, at::TensorList inputs,
                                c10::function_ref<void(Call&)> describe) {
  const at::TensorList some = outputs.empty() ? inputs : outputs;
  const c10::Device device =
      some.empty() ? manner.barrier_device.value_or(c10::kCPU) : some.front().device();
  Route& route = route_for(device, {.barrier = operation == Operation::kBarrier});
  Call call = new_call(operation, device);
  const auto prefix = [&](uint64_t sequence) {
    return error_prefix(name(operation), sequence, label_->name);
  };
  if (manner.timeout > kNoTimeout) call.timeout = manner.timeout;
  Request request{type, manner.async, outputs, inputs, nullptr, &manner};
  try {
    try {
      describe(call);
      if (NcclRoute* const nccl = nccl_route(); nccl == &route)
        nccl->decide_forwarding(call, outputs);
      if (manner.is_premul_sum() && !(call.forwarded && can_forward_factor(*manner.op, outputs))) {
        call.factor = premul_factor(*manner.op);
      }
    } catch (const c10::Error& error) {
      throw Refusal("passed an argument that torch rejects: " + error.msg());
    }
    check_device(device, route);
    request.on_end = observe(call, route, outputs, inputs);
    Handle work = route.launch(std::move(call), request);
    if (Batch* const batch = work ? open_batch() : nullptr) batch->works.push_back(work);
    return work;
  } catch (const Refusal& refusal) {
    request.end(Fault(refusal.what(), Fault::kWithdrawn));
    refuse(prefix(announce_refusal(operation, device, call.timeout)), refusal);
  } catch (const ThreadShortage& shortage) {
    // The peers know nothing of the call, so it can be made again.
    request.end(Fault(shortage.what(), Fault::kWithdrawn));
    drop_batch();
    refuse(prefix(route.setup().group->sequence() + 1), shortage);
  } catch (const BackendError& error) {
    CallChecker* const checker = gpu_checker();
    if (checker && error.kind == Fault::kCallsDiffer) checker->note_raised();
    throw;
  }
}

uint64_t Backend::announce_refusal(Operation operation, c10::Device device,
                                   std::optional<Timeout> timeout) {
  drop_batch();
  Call call = new_call(operation, device);
  call.refused = true;
  call.timeout = timeout.value_or(call.timeout);
  Route& route = route_for(device, {});
  observe(call, route, {}, {})(Fault("refused"), kAnySource);
  return route.refuse(std::move(call));
}

std::optional<std::string> Backend::fate(int peer) const {
  const Group& group = *cpu_->setup().group;
  const bool askable = peer >= 0 && peer < size_ && peer != rank_ && !group.inherited();
  const Failure fate = askable ? group.progress_engine()->fate(peer) : std::nullopt;
  return fate ? std::optional(fate->words) : std::nullopt;
}

}  // namespace densecoll
