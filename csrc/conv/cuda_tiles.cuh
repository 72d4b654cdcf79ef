// How the Hopper convs cut a map. A tile is 8 pixels wide, so each of its rows is one of `wgmma`'s groups of 8.
//
// A tile's input is loaded once, with a border of one pixel: its *halo*. A tap reads that same shared memory from
// another start, so there is no im2col, and a pixel crosses from L2 1.3 times where implicit GEMM takes nine.
#pragma once

#include <limits>

#include "arithmetic.h"
#include "conv/problem.h"
#include "cuda/hopper.cuh"

namespace mmvto::conv::cuda {

using namespace gpu;

constexpr int kTileColumns = 8, kHaloColumns = kTileColumns + 2, kTaps = 9;
constexpr int kChunk = kRowElements;  // channels at a time
constexpr int kStepTerms = 16;        // of one `wgmma`
constexpr int kTileRowBytes = kTileColumns * kRowBytes, kHaloRowBytes = kHaloColumns * kRowBytes;

struct Corner {
  int sample, row, column;

  __device__ __forceinline__ int4 box(int channel) const { return {channel, column, row, sample}; }
  __device__ __forceinline__ int4 halo_box(int channel) const { return {channel, column - 1, row - 1, sample}; }
};

template <int Rows>
struct Tiling {
  static constexpr int kPixels = Rows * kTileColumns, kHaloPixels = (Rows + 2) * kHaloColumns;
  int across, per_sample;

  explicit Tiling(const Map& map)
      : across(int(ceil_div(map.width, kTileColumns))), per_sample(int(across * ceil_div(map.height, Rows))) {}

  __device__ __forceinline__ Corner corner(int sample, int tile) const {
    return {sample, tile / across * Rows, tile % across * kTileColumns};
  }

  static CUtensorMap boxes(const Map& map, uint32_t border) {
    return describe_boxes(map.data, {map.channels, map.width, map.height, map.samples},
                          {kChunk, kTileColumns + 2 * border, Rows + 2 * border, 1});
  }
};

// A block fills an SM. Into how many blocks to split each of some `jobs` of so many `tiles`, to finish soonest, when
// a block also spends `overhead` tiles' time on starting and ending.
inline int best_splits(int64_t jobs, int64_t tiles, double overhead, int multiprocessors) {
  int best = 1;
  double least = std::numeric_limits<double>::infinity();
  for (int splits = 1; splits <= lesser(tiles, multiprocessors); ++splits) {
    const double time = ceil_div(jobs * splits, multiprocessors) * (ceil_div(tiles, splits) + overhead);
    if (time < least) least = time, best = splits;
  }
  return best;
}

// Autograd's thread may have no current context yet, and describing boxes needs one.
inline void bind_context(const Queue& queue) { check(cudaSetDevice(queue.device), "binding the device's context"); }

template <class Function>
void with_16_bit_type(DType dtype, Function function) {
  dtype == DType::bfloat16 ? function(BFloat16{}) : function(Float16{});
}

}  // namespace mmvto::conv::cuda
