#pragma once

#include <optional>
#include <vector>

#include "engine/call.h"
#include "transport/connection.h"

namespace densecoll {

enum class Agreeing : uint8_t {
  kAlways,
  kAssume,  // The user vouches that all ranks pass the same shapes and strides.
  kNever,   // There is no agreement, so the algorithm cannot depend on layouts.
};

enum class Reducing : uint8_t {
  kAuto,
  kExact,   // No reduction is left to the transport.
  kNative,  // MPI is given every sum that it can do correctly, also of half types and on a GPU.
};

// The settings that steer a collective, which all ranks share.
struct Rules {
  Reducing reducing = Reducing::kAuto;
  Agreeing agreeing = Agreeing::kAlways;
  // Under DENSECOLL_LOG=debug, this process's global rank. Steers nothing.
  std::optional<int> logged_as{};
};

// How a rank's memory lies relative to a wire order. A trait counts when all ranks have it.
enum Trait : uint8_t {
  kAdjacent = 1,    // The blocks are one contiguous buffer, in rank order.
  kStrided = 2,     // Every block has to be staged.
  kSeparate = 4,    // The single tensor is contiguous, and is not one of the blocks.
  kContiguous = 8,  // No block has to be staged, and nor has the single tensor.
};

// The element type on the wire. The order on the wire is that of the call's views.
struct WireType {
  int width = 1;
  bool widened = false;  // The tensors are of a narrower type, and travel as float32.
};

// What all ranks know alike of a collective, once they have agreed on it. Only this and the
// connection's capabilities may steer what goes on the wire.
struct Facts {
  Operation operation = Operation::kBarrier;
  Reduction reduction{};
  int width = 1;           // The bytes of an element of the call's dtype.
  uint8_t float32 = 0;     // Float32Parts.
  int size = 1;            // The number of ranks.
  int64_t longest = 0;     // The largest count of a block.
  bool even = true;        // All ranks know that all blocks have that count.
  bool is_inline = false;  // Each rank's input came with its header, in logical order.
  bool on_gpu = false;
  bool unexportable = false;  // CUDA IPC cannot export some rank's tensors, so all ranks stage.
  uint8_t traits = 0;         // The Traits that all ranks have in the wire order.
  Reducing reducing = Reducing::kAuto;
  std::vector<double> factors{};     // Of each rank, for PREMUL_SUM.
  std::optional<WireType> merged{};  // The inline inputs were reduced on the way, in this type.

  // The bytes of an element of a finished reduction.
  int result_width() const {
    const bool is_unrounded = operation == Operation::kReduceScatter && (float32 & kFloat32Output);
    return is_unrounded ? int{sizeof(float)} : width;
  }
  bool all(Trait trait) const { return (traits & trait) != 0; }
};

}  // namespace densecoll
