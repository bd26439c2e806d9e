#include "backend/routes/nccl_route.h"

#include <c10/core/StreamGuard.h>

#include "backend/routes/nccl_messages.h"
#include "backend/work/work.h"
#include "base/torch_versions.h"

namespace densecoll {
namespace {

Route::Setup with_a_group(Route::Setup setup) {
  if (setup.group) return setup;
  setup.group = Group::create(setup.rank, nullptr);
  if (setup.rules.agreeing == Agreeing::kAlways) setup.rules.agreeing = Agreeing::kNever;
  return setup;
}

}  // namespace

NcclRoute::NcclRoute(Setup setup, const c10::intrusive_ptr<c10d::Backend>& nccl,
                     const Topology& topology, int64_t workspace_bytes,
                     const std::shared_ptr<Group>& checked_over)
    : Route(with_a_group(setup), Gpu(setup.device)),
      communicator_(nccl, *gpu_, topology, workspace_bytes),
      state_(std::make_shared<NcclState>(*gpu_, nccl, this->workspace_bytes())),
      has_pair_communicators_(kNcclHasPairCommunicators) {
  if (!checked_over || nccl->getSize() == 1) return;
  const auto on_mismatch = [group = std::weak_ptr(setup_.group),
                            state = std::weak_ptr(state_)](const std::string& error) {
    if (const auto alive = group.lock()) alive->fail(error);
    try {
      if (const auto alive = state.lock()) alive->abort();
    } catch (const std::exception&) {  // The mismatch is the error to report.
    }
  };
  state_->checker = CallChecker::create(checked_over, on_mismatch);
}

NcclRoute::~NcclRoute() {
  if (checker()) checker()->close();
}

// ---- Collectives

void NcclRoute::raise_if_out_of_use(const auto& prefix) const {
  const Failure failure = checker() && !ended_ ? checker()->failure() : std::nullopt;
  if (!failure) return;
  checker()->note_raised(*failure);
  raise(prefix() + out_of_use(*failure));
}

// The checker must record a collective before NCCL does, since a mismatch can block the host.
void NcclRoute::note(const Call& call) const {
  if (!checker()) return;
  checker()->note(setup_.rules.agreeing == Agreeing::kAlways
                      ? RecentCall::of_agreed(call.operation)
                      : RecentCall::of(call, setup_.rank, gpu_->is_capturing()),
                  call.group);
}

// Nothing is ever ahead of the call, since only this route uses the group.
Failure NcclRoute::run_here(Call& call) {
  Failure failure;
  setup_.group->try_run(call, failure);
  return failure;
}

Route::Handle NcclRoute::launch(Call& call, const Request& request) {
  const auto prefix = [&](uint64_t sequence) {
    return error_prefix(name(call.operation), sequence, call.group);
  };
  raise_if_out_of_use([&] { return prefix(setup_.group->sequence() + 1); });
  Handle work;
  {
    const std::lock_guard lock(mutex_);
    const c10::Stream callers = gpu_->current_stream();
    const c10::StreamGuard guard(request.async ? gpu_->own_stream() : callers);
    StreamWork::Queued queued{};
    std::exception_ptr harmless;
    call.executor = [&](Call& call, const OperationContext& context, HostConnection* host) {
      harmless = run(call, context, host, request, callers, queued);
    };
    if (const Failure failure = run_here(call)) raise(*failure);
    if (harmless) {
      setup_.group->forget_last_call();
      std::rethrow_exception(harmless);
    }
    if (!request.async && !state_->blocking) return Work::completed(setup_.rank, request, gpu_);
    queued.error_prefix = prefix(setup_.group->sequence());
    queued.timeout = call.timeout;
    work = new_work(request, std::move(queued));
  }
  if (!request.async) work->wait();
  return work;
}

// Returns the error if memory ran out before the peers heard anything, so that the call can be made
// again.
std::exception_ptr NcclRoute::run(Call& call, const OperationContext& context, HostConnection* host,
                                  const Request& request, c10::Stream callers,
                                  StreamWork::Queued& queued) {
  if (request.async) queued.tensors = follow(callers, request);
  StreamWorkspace workspace(*gpu_, workspace_bytes() / 2, [&](int64_t bytes) {
    // A graph may be replayed at any time, so it shares nothing with the group's other calls.
    if (!request.async || gpu_->is_capturing()) return gpu_->allocate(bytes);
    queued.staging_user = context.sequence;
    return state_->staging.acquire(bytes, callers, context.sequence);
  });
  const auto note_call = [&] { note(call); };
  NcclConnection connection(communicator_, {.workspace = workspace,
                                            .tensors = {request.inputs, request.outputs},
                                            .timeout = context.timeout,
                                            .keeps_works = request.async || state_->blocking,
                                            .before_sending = note_call});
  if (host) connection.note_sending();  // The agreement comes first.
  try {
    const std::unique_ptr<Kernels> kernels = gpu_->accelerator().kernels(gpu_->current_stream());
    Connection& headers = host ? static_cast<Connection&>(*host) : connection;
    execute(call, context, {headers, connection, *kernels, setup_.rules, *traffic_});
  } catch (const c10::OutOfMemoryError&) {
    if (connection.has_sent()) throw;
    return std::current_exception();
  }
  connection.note_sending();  // A call that had nothing to send is compared too.
  queued.nccl_works = connection.take_works();
  return nullptr;
}

uint64_t NcclRoute::refuse(Call call) {
  const std::lock_guard lock(mutex_);
  call.executor = [&](Call& call, const OperationContext& context, HostConnection* host) {
    note(call);
    if (host) refusing()(call, context, host);
  };
  run_here(call);
  return setup_.group->sequence();
}

// Makes the current stream, which is one of ours, wait for the caller's.
std::unique_ptr<HeldTensors> NcclRoute::follow(c10::Stream callers, const Request& request) const {
  const c10::Stream ours = gpu_->current_stream();
  gpu_->order(Hazard::kInputs, Event(callers), ours);
  return std::make_unique<HeldTensors>(*gpu_, callers, ours, request.storages());
}

Route::Handle NcclRoute::new_work(const Request& request, StreamWork::Queued queued) {
  return c10::make_intrusive<StreamWork>(setup_.rank, request, weak_from_this(), state_,
                                         std::move(queued));
}

// ---- Messages

void NcclRoute::check(const MessageCall& message, bool batched) const {
  constexpr auto kRemedy = " Set DENSECOLL_CUDA=mpi or host, or pass CPU tensors.";
  if (ended_) throw Refusal("used a group that was destroyed or aborted.");
  if (message.peer == kAnySource) {
    throw Refusal(c10::str("named no source, but NCCL cannot receive from any rank.", kRemedy));
  }
  if (message.tag != 0) {
    throw Refusal(
        c10::str("passed a tag, but NCCL matches messages by their order alone.", kRemedy));
  }
  if (message.peer == setup_.rank && !batched) {
    throw Refusal("is its own peer, which NCCL allows only in batch_isend_irecv.");
  }
}

// torch gives each pair a stream, so that one pair never waits for another. So does this.
c10::Stream NcclRoute::stream_for(int peer) {
  const auto found = pair_streams_.find(peer);
  if (found != pair_streams_.end()) return found->second;
  return pair_streams_.emplace(peer, gpu_->another_stream()).first->second;
}

Route::Handle NcclRoute::post(std::span<MessageCall> messages, bool batched) {
  std::vector<at::Tensor> tensors;
  for (const MessageCall& message : messages) {
    check(message, batched);
    tensors.push_back(message.tensor);
  }
  const MessageCall& first = messages.front();
  const std::string prefix = message_prefix(first.call, first.peer, first.tag);
  raise_if_out_of_use([&] { return prefix; });
  const auto end_all = [&](const Failure& failure, int) {
    for (const MessageCall& message : messages) message.on_end(failure, message.peer);
  };
  const Request request{batched ? c10d::OpType::COALESCED : first.request().type,
                        /*async=*/true,
                        tensors,
                        {},
                        nullptr,
                        end_all};

  const std::lock_guard lock(mutex_);
  const c10::Stream callers = gpu_->current_stream();
  const c10::StreamGuard guard(batched ? gpu_->own_stream() : stream_for(first.peer));
  StreamWork::Queued queued{prefix, first.call.timeout, follow(callers, request), std::nullopt, {}};
  StreamWorkspace workspace(*gpu_, workspace_bytes() / 2,
                            [&](int64_t bytes) { return gpu_->allocate(bytes); });
  NcclConnection connection(communicator_, {.workspace = workspace,
                                            .tensors = {tensors},
                                            .timeout = first.call.timeout,
                                            .single_messages = !batched});
  Subgroup all(connection, *message_traffic_);
  const std::unique_ptr<Kernels> kernels = gpu_->accelerator().kernels(gpu_->current_stream());
  batched ? queue_batch(messages, all, *kernels) : queue_message(first, all, *kernels);
  queued.nccl_works = connection.take_works();
  for (const MessageCall& message : messages) {
    if (!checker()) break;
    checker()->note({message.peer, message.sends(), !batched && has_pair_communicators_,
                     message.block().count(), message.call.dtype.name},
                    message.call.group);
  }
  return new_work(request, std::move(queued));
}

// ---- The communicator's life

void NcclRoute::set_timeout(Timeout timeout) {
  timeout_ = timeout;
  if (checker()) checker()->set_timeout(timeout);
  nccl()->setTimeout(timeout);
}

void NcclRoute::connect() {
  const std::lock_guard lock(mutex_);
  nccl()->eagerConnectSingleDevice(setup_.device);
  has_pair_communicators_ = false;
  note_connected();
}

void NcclRoute::note_connected() {
  const std::lock_guard lock(mutex_);
  communicator_.exists = true;
  if (checker()) checker()->begin();
}

// Without a communicator of all ranks, there is nothing to shrink.
bool NcclRoute::can_shrink() {
  const std::lock_guard lock(mutex_);
  return communicator_.exists && !ended_ && !state_->aborted && nccl()->supportsShrinking();
}

c10::intrusive_ptr<c10d::Backend> NcclRoute::shrink(
    const std::vector<int64_t>& excluded, int flags,
    const c10::intrusive_ptr<c10d::Backend::Options>& options) {
  const c10::DeviceGuard guard(setup_.device);
  if (checker()) checker()->give_up();  // The excluded ranks may never answer.
  return nccl()->shrink(excluded, flags, options);
}

bool NcclRoute::drains() {
  const std::lock_guard lock(mutex_);
  Cancellation cancellation;
  const OperationContext context{"", 0, "", setup_.rank, timeout_, cancellation};
  try {
    gpu_->await(Hazard::kBarrier, Event(gpu_->own_stream()), context);
    for (const auto& [peer, stream] : pair_streams_) {
      gpu_->await(Hazard::kBarrier, Event(stream), context);
    }
    return true;
  } catch (const std::exception&) {
    return false;
  }
}

// NCCL's shutdown waits for all that is queued. In blocking mode, no watchdog would end that.
void NcclRoute::close() {
  Route::close();
  if (state_->aborted || (!ended_ && state_->blocking && !drains())) return abort();
  if (!ended_.exchange(true)) nccl()->shutdown();
}

void NcclRoute::abort() {
  Route::abort();
  ended_ = true;
  if (checker()) checker()->give_up();
  state_->abort();
}

}  // namespace densecoll
