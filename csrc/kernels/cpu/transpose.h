#pragma once

// A transpose, described in the terms of its commonest case, an image. On the *planar* side each
// channel is a run of pixels; on the *interleaved* side each pixel is a run of channels. The planar
// side streams through whole registers, a few channels at a time. The interleaved side is touched
// 16 bytes at a time, within a block that stays in cache.

#include <algorithm>

#include "kernels/cpu/gather.h"
#include "kernels/cpu/simd.h"
#include "layout/plan.h"

namespace densecoll::cpu {
namespace {

struct Image {
  int64_t pixels;
  int64_t channels;
  int64_t pixel_step;    // On the interleaved side.
  int64_t channel_step;  // On the planar side.
};

template <int Width, int Lanes, bool ToPlanar>
class Transposer {
 public:
  static constexpr int kChannels = kLaneBytes / Width;  // Of a tile.
  static constexpr int kPixels = Lanes * kChannels;

  // Needs at least kPixels pixels.
  static void run(const std::byte* from, std::byte* to, const Image& image) {
    if (image.channels >= kChannels) return blocks(from, to, image);
    few_channels(from, to, image);
  }

 private:
  using Tile = Register<Lanes>[kChannels];

  // Loads kPixels pixels, interleaved, and pads each to N channels with zeros.
  template <int N>
  static DENSECOLL_INLINE void load_planar(Register<Lanes> (&tile)[N], const std::byte* from,
                                           const Image& image, int64_t channels) {
    unrolled<N>([&](int i) {
      tile[i] =
          i < channels ? load<Register<Lanes>>(from + i * image.channel_step) : Register<Lanes>{};
    });
    transpose_lanes<Width>(tile);
  }

  // Moves kPixels pixels of the first `channels` channels.
  static DENSECOLL_INLINE void move_tile(const std::byte* from, std::byte* to, const Image& image,
                                         int64_t channels) {
    Tile tile;
    if constexpr (ToPlanar) {
      unrolled<kChannels>([&](int i) {
        tile[i] = load_lanes<Lanes>(from + i * image.pixel_step, kChannels * image.pixel_step);
      });
      transpose_lanes<Width>(tile);
      unrolled<kChannels>([&](int i) {
        if (i < channels) store(to + i * image.channel_step, tile[i]);
      });
    } else {
      load_planar(tile, from, image, channels);
      unrolled<Lanes>([&](auto l) __attribute__((always_inline)) {
        unrolled<kChannels>([&](int i) {
          store(to + (l * kChannels + i) * image.pixel_step, lane<decltype(l)::value>(tile[i]));
        });
      });
    }
  }

  static DENSECOLL_INLINE int64_t offset(bool planar, const Image& image, int64_t pixel,
                                         int64_t channel) {
    return planar ? channel * image.channel_step + pixel * Width
                  : pixel * image.pixel_step + channel * Width;
  }

  // Each block prefetches the next, on both sides: there are too many streams for the hardware to
  // follow. An extent that is no multiple of the tile ends with a tile that overlaps the last.
  __attribute__((flatten)) static void blocks(const std::byte* from, std::byte* to, Image image) {
    // The hardware follows a few channels' streams, so their block can be small enough for L1.
    // Many channels need long runs instead, in a block of at most 256 KiB: half of a small L2.
    constexpr int64_t kBlockChannels = 256;
    const int64_t run_bytes = image.channels <= 24 ? 256 : image.channels <= 128 ? 2048 : 1024;
    const int64_t block_pixels = run_bytes / Width;
    constexpr int kLinesPerTile = (kPixels * kLaneBytes + kLineBytes - 1) / kLineBytes;
    const std::byte* const planar = ToPlanar ? to : from;
    const std::byte* const interleaved = ToPlanar ? from : to;
    for (int64_t c0 = 0; c0 < image.channels; c0 += kBlockChannels) {
      const int64_t c1 = std::min(c0 + kBlockChannels, image.channels);
      for (int64_t p0 = 0; p0 < image.pixels; p0 += block_pixels) {
        const int64_t p1 = std::min(p0 + block_pixels, image.pixels);
        int64_t ahead_pixel = offset(false, image, p1, c0);
        int64_t ahead_byte = 0;
        for (int64_t c = c0; c < c1; c += kChannels) {
          const int64_t channel = std::min(c, image.channels - kChannels);
          for (int64_t p = p0; p < p1; p += kPixels) {
            if (p * Width % kLineBytes == 0) {
              unrolled<kChannels>([&](int i) {
                prefetch(planar, offset(true, image, p + block_pixels, channel + i));
              });
            }
            unrolled<kLinesPerTile>([&](int) {
              prefetch(interleaved, ahead_pixel + ahead_byte);
              ahead_byte += kLineBytes;
              if (ahead_byte >= (c1 - c0) * Width) {
                ahead_byte = 0;
                ahead_pixel += image.pixel_step;
              }
            });
            const int64_t pixel = std::min(p, image.pixels - kPixels);
            move_tile(from + offset(!ToPlanar, image, pixel, channel),
                      to + offset(ToPlanar, image, pixel, channel), image, kChannels);
          }
        }
      }
    }
  }

  // Pixels with gaps between them are interleaved in a buffer, and go from there in two moves of
  // Bytes each. Returns how many pixels it has moved.
  template <int Bytes>
  static DENSECOLL_INLINE int64_t to_spaced_pixels(const std::byte* from, std::byte* to,
                                                   const Image& image) {
    if constexpr (ToPlanar || Bytes < Width) {
      return 0;
    } else {
      constexpr int kPadded = 2 * Bytes / Width;
      constexpr int kBatch = 128;
      alignas(kLineBytes) std::byte padded[kBatch * 2 * Bytes];
      const int64_t pixels = image.pixels / kPixels * kPixels;
      for (int64_t first = 0; first < pixels; first += kBatch) {
        const int64_t count = std::min<int64_t>(kBatch, pixels - first);
        for (int64_t p = 0; p < count; p += kPixels) {
          Register<Lanes> tile[kPadded];
          load_planar(tile, from + (first + p) * Width, image, image.channels);
          unrolled<Lanes>([&](auto l) __attribute__((always_inline)) {
            unrolled<kPadded>([&](int i) {
              store(padded + p * 2 * Bytes + (l * kPadded + i) * kLaneBytes,
                    lane<decltype(l)::value>(tile[i]));
            });
          });
        }
        for (int64_t p = 0; p < count; p += kChannels) {
          prefetch(to, 2048);
          unrolled<kChannels>([&](int i) {
            copy_ends<Bytes>(padded + (p + i) * 2 * Bytes, to, image.channels * Width);
            to += image.pixel_step;
          });
        }
      }
      return pixels;
    }
  }

  // A lane is wider than a pixel here. Loads run on into the following pixels, and so do stores
  // where pixels have no gaps, since the next store overwrites the excess. The last few pixels go
  // one by one.
  __attribute__((flatten)) static void few_channels(const std::byte* from, std::byte* to,
                                                    Image image) {
    const int64_t pixel_bytes = image.channels * Width;
    int64_t done = 0;
    if (ToPlanar || image.pixel_step == pixel_bytes) {
      const int64_t spill = (kLaneBytes - pixel_bytes + image.pixel_step - 1) / image.pixel_step;
      for (; done + kPixels <= image.pixels - spill; done += kPixels) {
        move_tile(from + offset(!ToPlanar, image, done, 0), to + offset(ToPlanar, image, done, 0),
                  image, image.channels);
      }
    } else if (pixel_bytes >= 8) {
      done = to_spaced_pixels<8>(from, to, image);
    } else if (pixel_bytes >= 4) {
      done = to_spaced_pixels<4>(from, to, image);
    } else if (pixel_bytes >= 2) {
      done = to_spaced_pixels<2>(from, to, image);
    }
    Axis pixels{image.pixels - done, Width, image.pixel_step};
    Axis channels{image.channels, image.channel_step, Width};
    if constexpr (ToPlanar) {
      std::swap(pixels.from, pixels.to);
      std::swap(channels.from, channels.to);
    }
    if (pixels.size == 0) return;
    copy_plane<Width>(from + offset(!ToPlanar, image, done, 0),
                      to + offset(ToPlanar, image, done, 0), pixels, channels);
  }
};

template <int Width, bool ToPlanar>
void transpose_images(const Plan& plan, const std::byte* from, std::byte* to, const Image& image) {
  using Widest = Transposer<Width, kLanes, ToPlanar>;
  const auto run =
      image.pixels >= Widest::kPixels ? Widest::run : Transposer<Width, 1, ToPlanar>::run;
  for_each_plane(plan, [&](int64_t f, int64_t t) { run(from + f, to + t, image); });
}

template <int Width>
void transpose(const Plan& plan, const std::byte* from, std::byte* to) {
  constexpr int kSide = kLaneBytes / Width;
  const Axis inner = plan.inner;
  const Axis next = plan.next;
  // Tiles gain nothing on a tiny plane, nor on a few channels of elements that fill half a lane.
  if (std::max(inner.size, next.size) < std::max(kSide, 5) || (Width == 8 && inner.size <= 32)) {
    return gather<Width>(plan, from, to);
  }
  if (next.size < kSide || (inner.size >= kSide && inner.from <= next.to)) {
    transpose_images<Width, true>(plan, from, to, {inner.size, next.size, inner.from, next.to});
  } else {
    transpose_images<Width, false>(plan, from, to, {next.size, inner.size, next.to, inner.from});
  }
}

}  // namespace
}  // namespace densecoll::cpu
