#include <ATen/ops/empty.h>

#include "backend/backend.h"
#include "backend/profiling.h"
#include "backend/tensors.h"
#include "backend/work/combined_work.h"
#include "backend/work/message_work.h"
#include "backend/work/work.h"
#include "base/threads.h"

namespace densecoll {
namespace {

constexpr int64_t kMonitorTag = int64_t{1} << 32;

void add_participant(Backend::Participants& participants, const MessageCall& message) {
  if (!participants.peers) participants.peers.emplace();
  if (message.peer != kAnySource) participants.peers->push_back(message.peer);
}

}  // namespace

Backend::Handle Backend::send(Tensors& tensors, int peer, int tag) {
  return post(Operation::kSend, tensors, peer, tag);
}

Backend::Handle Backend::recv(Tensors& tensors, int peer, int tag) {
  return post(Operation::kReceive, tensors, peer, tag);
}

Backend::Handle Backend::recvAnysource(Tensors& tensors, int tag) {
  return post(Operation::kReceive, tensors, std::nullopt, tag);
}

Backend::Handle Backend::post(Operation operation, Tensors& tensors, std::optional<int> peer,
                              int64_t tag) {
  const c10::Device device = tensors.empty() ? c10::kCPU : tensors.front().device();
  MessageCall message{new_call(operation, device), peer.value_or(kAnySource), tag, {}, nullptr};
  const auto turn_down = [&](const std::exception& why) {
    message.withdraw(why.what());
    drop_batch();
    refuse(message_prefix(operation, label_->name, message.peer, tag), why);
  };
  try {
    if (cpu_->setup().group->inherited()) {
      throw Refusal("used a group of the process that this one was forked from.");
    }
    if (peer && (*peer < 0 || *peer >= size_)) {
      throw Refusal(c10::str("passed peer ", *peer, ", but the group has ", size_, " ranks."));
    }
    message.tensor = only(tensors);
    message.call.dtype = dtype_of(message.tensor);
    set_tensor(message.call, view_of(message.tensor), /*written=*/!message.sends());
    Batch* const batch = open_batch();
    if (batch && !device.is_cpu()) {
      message.on_end = observe(message, /*on_stream=*/supportsCoalescing());
      batch->messages.push_back(std::move(message));
      return nullptr;
    }
    Participants participants;
    if (!device.is_cpu()) add_participant(participants, message);
    Route& route = route_for(device, participants);
    check_device(device, route);
    message.on_end = observe(message, /*on_stream=*/&route == nccl_route());
    Handle work = route.post({&message, 1}, /*batched=*/false);
    if (batch) batch->works.push_back(work);
    return work;
  } catch (const Refusal& refusal) {
    turn_down(refusal);
  } catch (const ThreadShortage& shortage) {
    turn_down(shortage);
  }
  __builtin_unreachable();
}

// batch_isend_irecv returns one work if this is true, as on NCCL, and otherwise one for each
// message, as on gloo and MPI.
bool Backend::supportsCoalescing() const {
  return gpu_ ? nccl_route() != nullptr : may_use_nccl_ && cuda_is_in_use();
}

// torch does not end a batch that an exception interrupts, so a refusal or the next start does.
void Backend::startCoalescing() {
  drop_batch();
  const std::lock_guard lock(mutex_);
  batches_[std::this_thread::get_id()];
  has_batches_ = true;
}

Backend::Batch* Backend::open_batch() {
  if (!has_batches_) return nullptr;
  const std::lock_guard lock(mutex_);
  const auto found = batches_.find(std::this_thread::get_id());
  return found == batches_.end() ? nullptr : &found->second;
}

Backend::Batch Backend::take_batch() {
  const std::lock_guard lock(mutex_);
  const auto found = batches_.extract(std::this_thread::get_id());
  has_batches_ = !batches_.empty();
  return found ? std::move(found.mapped()) : Batch();
}

Backend::Handle Backend::endCoalescing() {
  Batch batch = take_batch();
  if (batch.messages.empty()) return combine(rank_, std::move(batch.works));
  Participants participants{.peers = {}, .batch = true};
  for (const MessageCall& message : batch.messages) add_participant(participants, message);
  const std::string prefix =
      "densecoll: a batch of messages in group \"" + batch.messages[0].call.group + "\": ";
  try {
    Route& route = route_for(batch.messages[0].tensor.device(), participants);
    for (const MessageCall& message : batch.messages) {
      check_device(message.tensor.device(), route);
    }
    batch.works.push_back(route.post(batch.messages, /*batched=*/true));
  } catch (const Refusal& refusal) {
    batch.withdraw(refusal.what());
    refuse(prefix, refusal);
  } catch (const ThreadShortage& shortage) {
    batch.withdraw(shortage.what());
    refuse(prefix, shortage);
  }
  return combine(rank_, std::move(batch.works));
}

// Rank 0 hears from all the others, and then answers. Its error names all that were late, whatever
// the flag says, and reaches those that wait for the answer.
void Backend::monitoredBarrier(const c10d::BarrierOptions& options, bool /*wait_all_ranks*/) {
  const std::function<void()> end_event = begin_event("monitored_barrier", {});
  const Timeout timeout = options.timeout >= kNoTimeout ? options.timeout : timeout_.load();
  const Clock::time_point deadline = deadline_after(timeout);
  Tensors nothing{at::empty({0}, at::kByte)};
  const auto start = [&](Operation operation, int peer) {
    return c10::static_intrusive_pointer_cast<MessageWork>(
        post(operation, nothing, peer, kMonitorTag));
  };
  if (rank_ != 0) {
    start(Operation::kSend, 0)->wait();
    // Rank 0 may come as late as the group allows, and only then starts its own timeout.
    const auto answer = start(Operation::kReceive, 0);
    answer->wait_until(deadline);
    answer->wait();
  } else {
    std::vector<c10::intrusive_ptr<MessageWork>> arrivals;
    for (int peer = 1; peer < size_; ++peer) arrivals.push_back(start(Operation::kReceive, peer));
    std::vector<int> late;
    std::string cause;
    for (int peer = 1; peer < size_; ++peer) {
      if (!arrivals[peer - 1]->wait_until(deadline)) {
        late.push_back(peer);
      } else if (const Failure& failure = arrivals[peer - 1]->failure()) {
        late.push_back(peer);
        cause = " " + failure->words;
      }
    }
    if (!late.empty()) {
      const std::string reason = in_words(late) +
                                 " did not reach monitored_barrier within its timeout of " +
                                 in_words(timeout) + ".";
      cpu_->setup().group->fail({reason, Fault::kTimeout});
      raise("densecoll: in group \"" + label_->name + "\", " + reason + cause);
    }
    for (int peer = 1; peer < size_; ++peer) start(Operation::kSend, peer)->wait();
  }
  if (end_event) end_event();
}

}  // namespace densecoll
