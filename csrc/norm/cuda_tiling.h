// How a map is cut into tiles. One block owns one tile: some channels and a range of pixels (a *split*) of one sample.
//
// A block's threads form columns along the channels and rows along the pixels. A thread keeps its channels for the
// whole tile, so their sums and coefficients stay in its registers, and it takes one vector an iteration:
//
//   channels-last   a vector is `width` channels of one pixel; neighbouring threads are neighbouring columns
//   contiguous      a vector is `width` pixels of one channel; neighbouring threads are neighbouring rows
//
// Either way a warp reads whole runs of memory, and one kernel serves both memory formats.
#pragma once

#include <initializer_list>

#include "cuda/device.h"
#include "norm/problem.h"

namespace mmvto::norm::cuda {

// Starting points, not yet tuned on a GPU. Two such blocks leave each thread 128 registers for loads in flight.
constexpr int kThreads = 256;
constexpr int kBlocksPerMultiprocessor = 2;
constexpr int kMostTileChannels = 128;

constexpr int kVectorBytes = 16;

// The workspace holds a record for each (sample, channel), then one for each (sample, split, channel).
constexpr int64_t kMostTermsBytes = 20, kMostSumBytes = 16;

struct Tiling {
  bool wide;          // 16-byte vectors, or else single elements
  bool on_chip;       // one launch: a tile has whole groups, and its splits are one cluster
  int tile_channels;  // the last tile of a sample may have fewer
  int columns;        // a power of two; those past the tile's channels idle
  int64_t tiles_across, splits;
  int64_t split_vectors;  // along the pixels
  int64_t blocks;
};

// `maps` are the addresses of every map that the pass reads or writes; absent ones are null.
Tiling choose_tiling(const Shape& shape, const gpu::DeviceInfo& device_info, std::initializer_list<const void*> maps);

// The columns for `count` things side by side.
MMVTO_INLINE int columns_for(int64_t count) {
  int columns = 1;
  while (columns < count && columns < kMostTileChannels) columns *= 2;
  return columns;
}

}  // namespace mmvto::norm::cuda
