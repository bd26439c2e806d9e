#include "backend/nccl_messages.h"

namespace densecoll {
namespace {

const Block& block_of(const Posting& posting) {
  return posting.call.blocks.front();
}

// The indices of each send to this rank itself, and of its receive.
std::vector<std::pair<size_t, size_t>> own_pairs(std::span<const Posting> postings, int rank) {
  std::vector<size_t> sends, receives;
  for (size_t i = 0; i < postings.size(); ++i) {
    if (postings[i].peer == rank) (postings[i].sends() ? sends : receives).push_back(i);
  }
  const auto fit = [&](size_t send, size_t receive) {
    return block_of(postings[send]).count() == block_of(postings[receive]).count() &&
           postings[send].call.dtype.name == postings[receive].call.dtype.name;
  };
  if (!std::ranges::equal(sends, receives, fit)) {
    throw Refusal("has sends to itself in a batch that do not match its receives from itself.");
  }
  std::vector<std::pair<size_t, size_t>> pairs;
  for (size_t i = 0; i < sends.size(); ++i) pairs.emplace_back(sends[i], receives[i]);
  return pairs;
}

}  // namespace

std::unique_ptr<Kernels> NcclMessages::kernels() const {
  return gpu_.accelerator().kernels(gpu_.current_stream());
}

// The allocator gives freed staging only to later work on the same stream.
std::byte* NcclMessages::prepare(const Posting& posting, Range range,
                                 std::vector<c10::Storage>& staging) const {
  const Block& block = block_of(posting);
  const int64_t bytes = block.bytes(range);
  if (block.view.contiguous()) {
    traffic_.passed_through += bytes;
    return block.direct(range);
  }
  auto* const data =
      static_cast<std::byte*>(staging.emplace_back(gpu_.allocate(bytes)).mutable_data());
  traffic_.staged += bytes;
  traffic_.packed += bytes;
  if (posting.sends()) kernels()->pack(block.view, range, data);
  return data;
}

void NcclMessages::complete(const Posting& posting, Range range, const std::byte* data) const {
  const Block& block = block_of(posting);
  if (!posting.sends() && !range.empty() && data != block.direct(range)) {
    kernels()->unpack(data, block.view, range);
  }
}

// Unlike wait(), it never blocks the host, whatever TORCH_NCCL_BLOCKING_WAIT says.
void NcclMessages::await(const Channel::Handle& work) const {
  if (work && gpu_.prevents(Hazard::kTransfer)) work->synchronize();
}

void NcclMessages::queue(const Posting& posting) const {
  const Block& block = block_of(posting);
  const int64_t slice = slice_bytes_ / block.view.width();
  for (int64_t begin = 0; begin < block.count(); begin += slice) {
    const Range range = Range{begin, begin + slice}.clipped(block.count());
    std::vector<c10::Storage> staging;
    std::byte* const data = prepare(posting, range, staging);
    await(posting.sends() ? channel_.send(posting.peer, data, block.bytes(range))
                          : channel_.receive(posting.peer, data, block.bytes(range)));
    complete(posting, range, data);
  }
}

void NcclMessages::queue_batch(std::span<const Posting> postings) const {
  const int rank = channel_.backend().getRank();
  const auto copies = own_pairs(postings, rank);
  std::vector<c10::Storage> staging;
  std::vector<std::byte*> data(postings.size());
  std::vector<Channel::Message> messages;
  for (size_t i = 0; i < postings.size(); ++i) {
    const Posting& posting = postings[i];
    if (posting.peer == rank && !posting.sends()) continue;
    const Block& block = block_of(posting);
    data[i] = prepare(posting, block.range, staging);
    const int64_t bytes = posting.peer == rank ? 0 : block.bytes(block.range);
    for (int64_t offset = 0; offset < bytes; offset += slice_bytes_) {
      messages.push_back({posting.peer, data[i] + offset, std::min(slice_bytes_, bytes - offset),
                          posting.sends()});
    }
  }
  if (!messages.empty()) await(channel_.exchange(messages));
  for (const auto& [send, receive] : copies) data[receive] = data[send];
  for (size_t i = 0; i < postings.size(); ++i) {
    complete(postings[i], block_of(postings[i]).range, data[i]);
  }
}

}  // namespace densecoll
