#include "backend/routes/nccl_route.h"

#include "backend/routes/nccl_forwarding.h"
#include "backend/work/work.h"
#include "engine/trace.h"

namespace densecoll {
namespace {

Route::Setup with_a_group(Route::Setup setup) {
  if (setup.group) return setup;
  setup.group = Group::create(setup.rank, nullptr);
  if (setup.rules.agreeing == Agreeing::kAlways) setup.rules.agreeing = Agreeing::kNever;
  return setup;
}

Route::Setup on_device(Route::Setup setup, c10::Device device) {
  setup.device = device;
  return setup;
}

int64_t bytes_in(at::TensorList tensors) {
  int64_t bytes = 0;
  for (const at::Tensor& tensor : tensors) bytes += tensor.nbytes();
  return bytes;
}

}  // namespace

NcclRoute::NcclRoute(Setup setup, Nccl settings, std::shared_ptr<NcclBackend> nccl)
    : Route(with_a_group(setup), Gpu(setup.device)),
      settings_(std::move(settings)),
      nccl_(std::move(nccl)),
      communicator_(nccl_->torch, *gpu_, settings_.topology, settings_.workspace_bytes),
      state_(std::make_shared<NcclState>(*gpu_, nccl_, workspace_bytes())),
      has_pair_communicators_(settings_.has_pair_communicators) {}

NcclRoute::NcclRoute(Setup setup, Nccl nccl, const std::shared_ptr<Group>& checked_over,
                     const std::string& group_name)
    : NcclRoute(std::move(setup), nccl, std::make_shared<NcclBackend>(nccl.backend)) {
  if (!checked_over || nccl.backend->getSize() == 1) return;
  const auto on_mismatch = [group = std::weak_ptr(setup_.group),
                            backend = std::weak_ptr(nccl_)](const Fault& mismatch) {
    if (const auto alive = group.lock()) alive->fail(mismatch);
    try {
      if (const auto alive = backend.lock()) alive->abort();
    } catch (const std::exception&) {  // The mismatch is the error to report.
    }
  };
  nccl_->checker = CallChecker::create(checked_over, group_name, on_mismatch);
}

NcclRoute::NcclRoute(const NcclRoute& other, c10::Device device)
    : NcclRoute(on_device(other.setup_, device), other.settings_, other.nccl_) {
  timeout_ = other.timeout_.load();
}

NcclRoute::~NcclRoute() {
  if (checker()) checker()->close();
}

// ---- Streams. The collectives and the batches take turns, and single messages do not.

// For a call that needs no kernel of ours.
void NcclRoute::leave_to_nccl(Launch& launch, bool is_in_turn) {
  launch.is_nccls_alone = true;
  if (!is_in_turn || !state_->order.must_pass_our_stream(launch.callers)) return;
  launch.guard.reset_stream(gpu_->own_stream());
  Event(launch.callers).block(gpu_->own_stream());
}

// Makes a stream of ours the current one, which first waits for the caller's.
void NcclRoute::move_to(c10::Stream ours, Launch& launch) {
  launch.guard.reset_stream(ours);
  Event(launch.callers).block(ours);
  if (ours == gpu_->own_stream()) state_->order.follow_nccls_stream(launch.callers);
  launch.queued.tensors =
      std::make_unique<HeldTensors>(*gpu_, launch.callers, ours, launch.request.storages());
}

Route::Handle NcclRoute::new_work(Launch& launch, bool is_in_turn) {
  StreamWork::Queued& queued = launch.queued;
  std::erase(queued.nccl_works, nullptr);
  // torch returns no work for a list with nothing in it to move.
  if (launch.is_nccls_alone && !queued.nccl_works.empty()) {
    queued.nccls = std::make_shared<NcclsCall>(*gpu_, queued.nccl_works.back(), launch.request,
                                               launch.callers);
  }
  if (is_in_turn && (queued.nccls || queued.tensors)) {
    queued.turn = state_->order.note_queued(launch.callers, queued.nccls);
  }
  return c10::make_intrusive<StreamWork>(setup_.rank, launch.request, weak_from_this(), state_,
                                         std::move(queued));
}

// ---- Collectives

void NcclRoute::raise_if_out_of_use(const auto& prefix) const {
  const Failure failure = checker() && !ended_ ? checker()->failure() : std::nullopt;
  if (!failure) return;
  if (failure->kind == Fault::kCallsDiffer) checker()->note_raised();
  raise(prefix() + out_of_use(*failure));
}

// The checker must record a collective before NCCL does, since a mismatch can block the host.
void NcclRoute::note(const Call& call, const OperationContext& context, Launch* launch) const {
  if (launch) launch->has_sent = true;
  if (call.operation == Operation::kBarrier && launch) {
    launch->queued.await_on_host =
        [checker = checker(), then = launch->request.manner->await_on_host,
         calls = checker() ? checker()->note_barrier(/*is_compared=*/true)
                           : 0](const OperationContext& context) {
          if (checker) checker->await_barrier(calls, context);
          then(context);
        };
  } else if (checker() && setup_.rules.agreeing == Agreeing::kAlways) {
    checker()->note_agreed(call.operation);
  } else if (checker()) {
    checker()->note(call, gpu_->is_capturing(), context.among_threads);
  }
}

// Nothing is ever ahead of the call, since only this route uses the group.
Failure NcclRoute::run_here(const Call& call, const Executor& executor) {
  Failure failure;
  setup_.group->try_run(call, executor, failure);
  return failure;
}

void NcclRoute::decide_forwarding(Call& call, at::TensorList outputs) const {
  call.forwarded = can_forward(call, outputs, setup_.rules, nccl()->getSize());
}

Route::Handle NcclRoute::launch(Call&& call, const Request& request) {
  raise_if_out_of_use(
      [&] { return error_prefix(name(call.operation), setup_.group->sequence() + 1, call.group); });
  Handle work;
  {
    const std::lock_guard lock(mutex_);
    const bool is_barrier = call.operation == Operation::kBarrier;
    Launch launch{request, gpu_->current_stream(), request.async || nccl_->blocking || is_barrier};
    std::exception_ptr harmless;
    const auto run_or_give_back = [&](const Call&, const OperationContext& context,
                                      HostConnection* host) {
      try {
        run(call, context, host, launch);
      } catch (const c10::OutOfMemoryError&) {
        if (launch.has_sent) throw;
        harmless = std::current_exception();  // The call can be made again.
      }
    };
    // An Executor holds a reference without allocating.
    if (const Failure failure = run_here(call, std::ref(run_or_give_back))) {
      request.end(failure);
      raise(*failure);
    }
    if (harmless) {
      setup_.group->forget_last_call();
      request.end(Fault("out of memory.", Fault::kWithdrawn));
      std::rethrow_exception(harmless);
    }
    if (!launch.keeps_works) {
      request.end();
      return nullptr;  // As torch's NCCL backend does.
    }
    launch.queued.error_prefix = [operation = call.operation, sequence = setup_.group->sequence(),
                                  group = call.group] {
      return error_prefix(name(operation), sequence, group);
    };
    launch.queued.timeout = call.timeout;
    work = new_work(launch, /*is_in_turn=*/true);
  }
  if (!request.async) work->wait();
  return work;
}

// In blocking mode every call ends on a stream of ours, where close() can see whether it is stuck.
void NcclRoute::run(const Call& call, const OperationContext& context, HostConnection* host,
                    Launch& launch) {
  const Request& request = launch.request;
  std::optional<Trace> trace;
  if (call.forwarded && setup_.rules.logged_as) {
    trace.emplace(call, context, communicator_.capabilities, *traffic_).note_algorithm("forwarded");
  }
  if (call.forwarded && !nccl_->blocking && needs_no_packing(call, request)) {
    // torch coalesces a list, which uses the current device.
    const bool is_list = request.outputs.size() != 1 || request.inputs.size() > 1 ||
                         request.type == c10d::OpType::COALESCED;
    if (is_list) launch.guard.reset_stream(launch.callers);
    leave_to_nccl(launch, /*is_in_turn=*/launch.keeps_works);
    run_forwarded(call, context, launch, nullptr);
  } else {
    const bool is_on_ours = request.async || call.operation == Operation::kBarrier;
    is_on_ours ? move_to(gpu_->own_stream(), launch) : launch.guard.reset_stream(launch.callers);
    StreamWorkspace workspace(*gpu_, workspace_bytes() / 2, [&](int64_t bytes) {
      // A graph may be replayed at any time, so it shares nothing with the group's other calls.
      if (!request.async || gpu_->is_capturing()) return gpu_->allocate(bytes);
      launch.queued.staging_user = context.sequence;
      return state_->staging.acquire(bytes, launch.callers, context.sequence);
    });
    call.forwarded ? run_forwarded(call, context, launch, &workspace)
                   : run_in_chunks(call, context, host, launch, workspace);
  }
  if (trace) trace->print(*setup_.rules.logged_as, nullptr);
}

// With no workspace, NCCL gets the request's own tensors.
void NcclRoute::run_forwarded(const Call& call, const OperationContext& context, Launch& launch,
                              StreamWorkspace* workspace) {
  const Request& request = launch.request;
  const auto send = [&](std::vector<at::Tensor> outputs, std::vector<at::Tensor> inputs) {
    note(call, context, &launch);
    Handle work =
        forward(*nccl(), call, request, std::move(outputs), std::move(inputs), launch.keeps_works);
    communicator_.exists = true;
    if (launch.keeps_works) launch.queued.nccl_works.push_back(work);
    return work;
  };
  if (!workspace) {
    send(request.outputs.vec(), request.inputs.vec());
    traffic_->passed_through += std::max(bytes_in(request.outputs), bytes_in(request.inputs));
    return;
  }
  const PackedOperands packed(operands_of(call, request, setup_.rank), *workspace,
                              workspace_bytes(), *traffic_);
  const size_t outputs = request.outputs.size();
  join(send(packed.tensors(0, outputs), packed.tensors(outputs, packed.size())));
  packed.unpack();
}

void NcclRoute::run_in_chunks(const Call& call, const OperationContext& context,
                              HostConnection* host, Launch& launch, StreamWorkspace& workspace) {
  const auto note_call = [&] { note(call, context, &launch); };
  NcclConnection connection(communicator_,
                            {.workspace = workspace,
                             .tensors = {launch.request.inputs, launch.request.outputs},
                             .scalar = call.dtype.scalar,
                             .timeout = context.timeout,
                             .keeps_works = launch.keeps_works,
                             .before_sending = note_call});
  if (host) connection.note_sending();  // The agreement comes first.
  Connection& headers = host ? static_cast<Connection&>(*host) : connection;
  execute(call, context,
          {headers, connection, *current_kernels(gpu_->device()), setup_.rules, *traffic_});
  launch.queued.nccl_works = connection.finish();
}

uint64_t NcclRoute::refuse(Call call) {
  const std::lock_guard lock(mutex_);
  run_here(call, [&](const Call&, const OperationContext& context, HostConnection* host) {
    note(call, context, nullptr);
    if (host) refusing()(call, context, host);
  });
  return setup_.group->sequence();
}

// ---- Messages

void NcclRoute::check(std::span<const MessageCall> messages, bool batched) const {
  if (ended_) throw Refusal("used a group that was destroyed or aborted.");
  std::vector<std::pair<int64_t, std::array<char, 16>>> own[2];  // Its receives, and its sends.
  for (const MessageCall& message : messages) {
    if (message.peer == kAnySource) {
      throw Refusal(
          "named no source, but NCCL cannot receive from any rank. Set DENSECOLL_CUDA=mpi or host, "
          "or pass CPU tensors.");
    }
    if (message.peer != setup_.rank) continue;
    if (!batched) throw Refusal("is its own peer, which NCCL allows only in batch_isend_irecv.");
    own[message.sends()].emplace_back(message.block().count(), message.call.dtype.name);
  }
  if (own[0] != own[1]) {
    throw Refusal("has sends to itself in a batch that do not match its receives from itself.");
  }
}

// torch gives each pair a stream, so that one pair never waits for another. So does this.
c10::Stream NcclRoute::stream_for(int peer) {
  const auto found = pair_streams_.find(peer);
  if (found != pair_streams_.end()) return found->second;
  return pair_streams_.emplace(peer, gpu_->another_stream()).first->second;
}

Route::Handle NcclRoute::post(std::span<MessageCall> messages, bool batched) {
  check(messages, batched);
  const MessageCall& first = messages.front();
  const auto prefix = [operation = first.call.operation, group = first.call.group,
                       peer = first.peer,
                       tag = first.tag] { return message_prefix(operation, group, peer, tag); };
  raise_if_out_of_use(prefix);
  std::vector<at::Tensor> tensors;
  for (const MessageCall& message : messages) tensors.push_back(message.tensor);
  const auto end_all = [&](const Failure& failure, int) {
    for (const MessageCall& message : messages) message.on_end(failure, message.peer);
  };
  const Request request{batched ? c10d::OpType::COALESCED : first.request().type,
                        /*async=*/true,
                        tensors,
                        {},
                        end_all};

  const std::lock_guard lock(mutex_);
  const c10::DeviceGuard guard(setup_.device);  // torch's coalescing uses the current device.
  Launch launch{
      request, gpu_->current_stream(), /*keeps_works=*/true, {prefix, first.call.timeout}};
  std::vector<Handle>& works = launch.queued.nccl_works;
  if (!nccl_->blocking && needs_no_packing(first.call, request)) {
    leave_to_nccl(launch, /*is_in_turn=*/batched);
    works.push_back(forward(*nccl(), messages, tensors, batched));
    message_traffic_->passed_through += bytes_in(tensors);
  } else {
    move_to(batched ? gpu_->own_stream() : stream_for(first.peer), launch);
    StreamWorkspace workspace(*gpu_, workspace_bytes() / 2,
                              [&](int64_t bytes) { return gpu_->allocate(bytes); });
    const PackedOperands packed(operands_of(messages), workspace, workspace_bytes(),
                                *message_traffic_);
    join(works.emplace_back(forward(*nccl(), messages, packed.tensors(0, packed.size()), batched)));
    packed.unpack();
  }
  communicator_.exists |= batched;
  for (const MessageCall& message : messages) {
    if (!checker()) break;
    checker()->note({message.peer, message.sends(), !batched && has_pair_communicators_,
                     message.block().count(), message.call.dtype.name});
  }
  return new_work(launch, /*is_in_turn=*/batched);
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
}

// Without a communicator of all ranks, there is nothing to shrink.
bool NcclRoute::can_shrink() {
  const std::lock_guard lock(mutex_);
  return communicator_.exists && !ended_ && !nccl_->aborted && nccl()->supportsShrinking();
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
    Event(gpu_->own_stream()).await(context);
    for (const auto& [peer, stream] : pair_streams_) Event(stream).await(context);
    return true;
  } catch (const std::exception&) {
    return false;
  }
}

// NCCL's shutdown waits for all that is queued. In blocking mode, no watchdog would end that.
void NcclRoute::close() {
  Route::close();
  if (nccl_->aborted || (!ended_ && nccl_->blocking && !drains())) return abort();
  if (!ended_.exchange(true)) nccl()->shutdown();
}

void NcclRoute::abort() {
  Route::abort();
  ended_ = true;
  if (checker()) checker()->give_up();
  nccl_->abort();
}

}  // namespace densecoll
