#include "transport/gloo/pair.h"

#include <ATen/record_function.h>

#include <algorithm>
#include <torch/csrc/distributed/c10d/HashStore.hpp>

#include "base/threads.h"
#include "transport/c10d/torch_types.h"
#include "transport/gloo/descriptors.h"

namespace densecoll::gloo {

// gloo has one type for all of its errors, so only their text tells that the peer has closed.
Fault explain_loss(int peer, const std::exception& error) {
  if (dynamic_cast<const ThrownFault*>(&error)) return fault_of(error);
  const auto* const torchs = dynamic_cast<const c10::Error*>(&error);
  const std::string text = torchs ? torchs->what_without_backtrace() : error.what();
  for (const char* words : {"by peer", "Broken pipe"}) {
    if (text.find(words) != text.npos) return has_left(peer, Fault::kDisconnected);
  }
  return "gloo lost the connection to rank " + std::to_string(peer) + ": " + text;
}

// Stands for a transfer that gloo could not be given when it was started. The pair's mutex guards
// it.
class Pair::Deferred final : public c10d::Work {
 public:
  Deferred(std::shared_ptr<Pair> pair, std::function<Handle()> start)
      : pair_(std::move(pair)), start_(std::move(start)) {}
  ~Deferred() override {
    const std::lock_guard lock(pair_->mutex_);
    pair_->deferred_.remove(this);
  }

  void start() { work_ = start_(); }

  bool wait(std::chrono::milliseconds timeout) override {
    std::unique_lock lock(pair_->mutex_);
    pair_->changed_.wait(lock, [&] { return is_aborted_ || work_ || pair_->failure_; });
    if (std::exchange(is_aborted_, false)) return false;
    if (!work_) throw_fault(*pair_->failure_);
    lock.unlock();
    return work_->wait(timeout);
  }

  // As in gloo, this ends one wait, and leaves the transfer pending.
  void abort() override {
    const std::lock_guard lock(pair_->mutex_);
    if (work_) return work_->abort();
    is_aborted_ = true;
    pair_->changed_.notify_all();
  }

 private:
  const std::shared_ptr<Pair> pair_;
  const std::function<Handle()> start_;
  Handle work_;
  bool is_aborted_ = false;
};

// gloo sets a key to its address, and then reads the peer's. Here, setting a key swaps it for the
// peer's entry, which travels as the key, a zero byte and the value.
class Pair::AddressStore final : public c10d::HashStore {
 public:
  struct Closed {};  // torch would log a std::exception.

  AddressStore(Pair& pair, const Handshake& handshake) : pair_(pair), handshake_(handshake) {}

  c10::intrusive_ptr<Store> clone() override {
    return c10::intrusive_ptr<AddressStore>::reclaim_copy(this);
  }

  void set(const std::string& key, const std::vector<uint8_t>& value) override {
    HashStore::set(key, value);
    const std::string ours = key + '\0' + std::string(value.begin(), value.end());
    handshake_.send_address(std::as_bytes(std::span(ours)));
    std::unique_lock lock(pair_.mutex_);
    pair_.changed_.wait(lock, [&] { return pair_.failure_ || !pair_.addresses_.empty(); });
    if (pair_.failure_) throw Closed();
    const std::vector<std::byte>& entry = pair_.addresses_.front();
    const std::string theirs(reinterpret_cast<const char*>(entry.data()), entry.size());
    pair_.addresses_.pop_front();
    const size_t end = theirs.find('\0');
    HashStore::set(theirs.substr(0, end), {theirs.begin() + (end + 1), theirs.end()});
  }

 private:
  // These are used only while the backend is being made.
  Pair& pair_;
  const Handshake& handshake_;
};

void Pair::connect(c10::intrusive_ptr<c10d::Backend> prototype, Handshake handshake) {
  const auto fail = [self = shared_from_this(), handshake](const Fault& why) {
    self->close(why);
    handshake.send_failure(why);
  };
  const auto body = [this, prototype, handshake, fail] {
    try {
      make_backend(*prototype, handshake);
    } catch (const AddressStore::Closed&) {
    } catch (const std::exception& error) {
      fail(explain_loss(peer_, error));
    }
    promised_descriptors -= interfaces_;
  };
  promised_descriptors += interfaces_;
  const bool has_descriptors = has_spare_descriptors();
  if (has_descriptors && try_thread("densecoll-dial", body)) return;
  promised_descriptors -= interfaces_;
  fail(has_descriptors ? Fault("rank " + std::to_string(rank_) + " " + ThreadShortage().what())
                       : lacks_descriptors(rank_));
}

// Without gloo's headers, merge() is the one way to construct its backend from C++.
void Pair::make_backend(c10d::Backend& prototype, const Handshake& handshake) {
  const auto backend = prototype.merge(c10::make_intrusive<AddressStore>(*this, handshake),
                                       prototype.getBackendOptions(), rank_ > peer_, 2);
  const std::lock_guard lock(mutex_);
  if (failure_) return;
  gloo_ = backend;
  try {
    for (Deferred* transfer : std::exchange(deferred_, {})) transfer->start();
  } catch (const std::exception& error) {
    failure_ = explain_loss(peer_, error);
  }
  changed_.notify_all();
}

void Pair::add_address(std::vector<std::byte> address) {
  const std::lock_guard lock(mutex_);
  addresses_.push_back(std::move(address));
  changed_.notify_all();
}

bool Pair::is_connecting() {
  const std::lock_guard lock(mutex_);
  return !gloo_ && !failure_;
}

// torch takes the device whose index is the tag's remainder.
Handle Pair::start_now(bool outgoing, std::byte* data, int64_t bytes, Tag tag) {
  // A transfer may outlast a profiler, and its end would then write to memory that has been freed.
  const at::DisableRecordFunctionGuard unprofiled;
  int& next = next_interface_[tag][outgoing];
  const int peer = peer_ > rank_;
  const int gloos_tag = tag * interfaces_ + std::exchange(next, (next + 1) % interfaces_);
  std::vector tensors{borrow(data, bytes, at::kByte, at::kCPU, data)};
  return outgoing ? gloo_->send(tensors, peer, gloos_tag) : gloo_->recv(tensors, peer, gloos_tag);
}

Handle Pair::start(bool outgoing, std::byte* data, int64_t bytes, Tag tag) {
  const std::lock_guard lock(mutex_);
  try {
    if (gloo_ && !failure_) return start_now(outgoing, data, bytes, tag);
  } catch (const std::exception& error) {
    failure_ = explain_loss(peer_, error);
  }
  auto transfer = c10::make_intrusive<Deferred>(
      shared_from_this(), [=, this] { return start_now(outgoing, data, bytes, tag); });
  if (!failure_) deferred_.push_back(transfer.get());
  return transfer;
}

void Pair::close(const Fault& why) {
  c10::intrusive_ptr<c10d::Backend>
      gloo;  // Destroying it waits for gloo's thread, so it goes last.
  const std::lock_guard lock(mutex_);
  if (!failure_) failure_ = why;
  gloo.swap(gloo_);
  deferred_.clear();
  changed_.notify_all();
}

}  // namespace densecoll::gloo
