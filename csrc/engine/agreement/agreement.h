#pragma once

#include "engine/agreement/header.h"
#include "engine/execute.h"

namespace densecoll {

// The agreement, which starts every collective. Exchanges headers if the rules or the call need it,
// and throws Mismatch if they differ. Permutes the call's views to the wire order that results.
Facts agree(Call& call, const OperationContext& context, const Resources& with);

// The room for this rank's inline input, after its next header.
inline std::span<std::byte> inline_room(const Resources& with) {
  const std::span<std::byte> room = with.headers.next_header().subspan(kHeaderBytes);
  return &with.headers == &with.data ? room : room.first(0);
}
// Packs a whole block into that room at `to`, and returns the end of the packed data.
std::byte* pack_inline(const Call& call, const Block& block, std::byte* to, const Resources& with);
// Where a rank's input is, if it came inline.
inline const std::byte* inline_from(const Connection& connection, int rank) {
  return connection.header_from(rank) + kHeaderBytes;
}

}  // namespace densecoll
