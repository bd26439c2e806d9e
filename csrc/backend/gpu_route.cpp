// How a backend gets its route for CUDA tensors, and what it passes on to torch's NCCL backend.

#include "backend/backend.h"
#include "backend/python_exit.h"
#include "backend/work/work.h"

namespace densecoll {

// A device with no route, or a group that has ended, gets the CPU's route. check_device() then
// raises.
Route& Backend::route_for(c10::Device device, const Participants& participants) {
  note_calling_thread();  // Every call passes through here.
  if (!device.is_cuda()) return *cpu_;
  choose_route(device, participants);
  Route* const gpu = gpu_;
  return gpu ? *gpu : *cpu_;
}

// A barrier names no GPU for certain, so the first tensor may still move the route to another.
void Backend::choose_route(std::optional<c10::Device> device, const Participants& participants) {
  if (is_route_settled_ || ended_ || cpu_->setup().group->inherited()) return;
  const std::lock_guard lock(connecting_);
  const bool is_collective = !participants.peers;
  if (!gpu_) {
    choice_ = hooks_.choose_gpu(device, participants);
    all_have_chosen_ = is_collective;
    make_gpu_route(choice_->device);
  } else if (is_device_guessed_ && device && *device != gpu_.load()->setup().device) {
    make_gpu_route(*device);
  }
  is_device_guessed_ &= participants.barrier;
  if (nccl_route() && !all_have_chosen_ && (is_collective || participants.batch)) {
    hooks_.confirm(participants.batch);
    all_have_chosen_ = true;
  }
  // Connecting waits for all ranks, so it happens where making NCCL's communicator does.
  const bool all_will_come = all_have_chosen_ || !choice_->has_pair_communicators;
  if (CallChecker* const checker = gpu_checker();
      checker && all_will_come && !checker->compares_collectives()) {
    checker->compare_over(hooks_.connect_checks(cpu_->setup().group->is_threaded()));
  }
  if (nccl_route() && is_collective) barriers_on_nccl_ = true;
  is_route_settled_ = !is_device_guessed_ && (barriers_on_nccl_ || !nccl_route());
}

void Backend::make_gpu_route(c10::Device device) {
  const GpuChoice& choice = *choice_;
  const std::shared_ptr<Group>& host = cpu_->setup().group;
  const bool uses_second = choice.nccl || (choice.transport == "mpi" && second_);
  const Route::Setup setup{rank_,
                           device,
                           choice.transport,
                           choice.reason,
                           uses_second ? second_ : host,
                           cpu_->setup().rules};
  if (!choice.nccl) {
    gpu_routes_.push_back(make_staged_route(setup, choice.device_pointers, choice.workspace_bytes));
  } else if (const NcclRoute* const guessed = nccl_) {
    const auto route = std::make_shared<NcclRoute>(*guessed, device);
    gpu_routes_.push_back(route);
    nccl_ = route.get();
  } else {
    const auto route = std::make_shared<NcclRoute>(
        setup,
        NcclRoute::Nccl{choice.nccl, Topology(hosts_), choice.workspace_bytes,
                        choice.has_pair_communicators},
        checks_calls_ ? host : nullptr, label_->name);
    route->set_timeout(timeout_);
    set_flight_checker(*label_, route->checker());
    choice.nccl->setGroupDesc(pg_desc_);  // The flight recorder shows it.
    if (timed_) choice.nccl->enableCollectivesTiming();
    if (extra_timeout_.load() > Timeout{}) hooks_.extend_timeout(choice.nccl, extra_timeout_);
    gpu_routes_.push_back(route);
    nccl_ = route.get();
  }
  gpu_ = gpu_routes_.back().get();
}

void Backend::check_device(c10::Device device, const Route& route) const {
  if (device.is_cpu() || device == route.setup().device) return;
  throw Refusal("passed a tensor on " + device.str() +
                (&route == cpu_.get() ? " to a group that has ended, or is its parent's."
                                      : ", but has used " + route.setup().device.str() +
                                            " in this group. Each rank has one device."));
}

void Backend::eagerConnectSingleDevice(at::Device device) {
  if (device.is_cuda() && has_kernels(device)) connect(device, /*is_guess=*/false);
}

void Backend::connect(std::optional<c10::Device> device, bool is_guess) {
  choose_route(device, {.barrier = is_guess});
  if (NcclRoute* const route = nccl_route()) route->connect();
  eager_ = gpu_ != nullptr;
}

// ---- The features of torch's NCCL backend

CallChecker* Backend::gpu_checker() const {
  const NcclRoute* const route = nccl_route();
  return route ? route->checker().get() : nullptr;
}

c10::intrusive_ptr<c10d::Backend> Backend::find_nccl() const {
  if (const NcclRoute* const route = nccl_route()) return route->nccl();
  return gpu_ || ended_ ? nullptr : hooks_.unconnected_nccl();
}

std::string Backend::lacks_nccl(std::string_view feature) const {
  const Route* const gpu = gpu_;
  return "densecoll: " + std::string(feature) + " needs NCCL, but the group " +
         (gpu ? "uses " + gpu->setup().transport + ": " + gpu->setup().reason + "."
              : "has not been passed a CUDA tensor yet. Pass device_id= to init_process_group.");
}

c10::intrusive_ptr<c10d::Backend> Backend::nccl_for(std::string_view feature) const {
  if (auto nccl = find_nccl()) return nccl;
  raise(lacks_nccl(feature));
}

// NCCL keeps the extension until the next call has ended. Our own waits keep it until a barrier.
void Backend::addEphemeralTimeout(const Timeout& extension) {
  extra_timeout_ = extra_timeout_.load() + extension;
  if (const NcclRoute* const route = nccl_route()) hooks_.extend_timeout(route->nccl(), extension);
}

void Backend::enableCollectivesTiming() {
  timed_ = true;
  if (const NcclRoute* const route = nccl_route()) route->nccl()->enableCollectivesTiming();
}

void Backend::registerOnCompletionHook(
    std::function<void(std::shared_ptr<c10d::WorkInfo>)>&& hook) {
  const auto nccl = nccl_for("_register_on_completion_hook");
  if (timed_) nccl->enableCollectivesTiming();
  nccl->registerOnCompletionHook(std::move(hook));
}

void Backend::waitForPendingWorks() {
  nccl_for("_wait_for_pending_works")->waitForPendingWorks();
}

std::shared_ptr<c10::Allocator> Backend::getMemAllocator() {
  return nccl_for("mem_allocator")->getMemAllocator();
}

bool Backend::supportsTensorAlloc(c10::DeviceIndex device) {
  const NcclRoute* const route = nccl_route();
  return route && route->nccl()->supportsTensorAlloc(device);
}

at::Tensor Backend::allocateTensor(long size, at::TensorOptions options) {
  return nccl_for("allocate_tensor")->allocateTensor(size, options);
}

#if TORCH_VERSION_MINOR >= 14
bool Backend::supportsWindow() const {
  const NcclRoute* const route = nccl_route();
  return route && route->nccl()->supportsWindow();
}

c10::intrusive_ptr<c10d::Window> Backend::new_window(const std::optional<at::Tensor>& tensor) {
  return nccl_for("new_window")->new_window(tensor);
}
#endif

}  // namespace densecoll
