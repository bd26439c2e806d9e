#pragma once

#include "cuda_emulator.h"
#include "kernel_cases.h"

namespace densecoll::test {

inline Layout flat(int width, int64_t count) {
  return {width, {count}, {1}};
}

inline Layout channels_last(int width, int64_t images, int64_t channels, int64_t pixels) {
  return {width, {images, channels, pixels}, {channels * pixels, 1, channels}};
}

inline Range whole(const Layout& layout) {
  return {0, layout.at(nullptr).count()};
}

// Each is a file of cases, and exits at the first that fails.
void check_copies();
void check_reductions();
void check_costs();

}  // namespace densecoll::test
