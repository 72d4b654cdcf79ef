// Merges the sums of a block's threads: by shuffles within a warp, then through shared memory. The order is fixed and
// there are no atomics, so results repeat bit for bit.
#pragma once

#include "cuda/vector.cuh"
#include "norm/cuda_tiling.h"
#include "norm/math.h"

namespace mmvto::norm::cuda {

using gpu::Array;
using gpu::kWarpLanes;

constexpr int kWarps = kThreads / kWarpLanes;

// Moments that also keep what rounding took from the mean. Without it each of a dozen merges would add its own half
// ulp, which shows in data far from 0; and double is 64 times slower on a consumer GPU.
struct CompensatedMoments : Moments<float> {
  float remainder = 0;
};

__device__ __forceinline__ void merge(CompensatedMoments& into, const CompensatedMoments& part) {
  const float origin = into.count == 0 ? part.mean : into.mean;
  Moments<float> shifted{into.count, into.remainder, into.deviations};
  shifted.merge({part.count, part.mean - origin + part.remainder, part.deviations});
  const float mean = origin + shifted.mean;
  into = {{shifted.count, mean, shifted.deviations}, shifted.mean - (mean - origin)};
}

__device__ __forceinline__ void merge(Correction<float>& into, const Correction<float>& part) { into.add(part); }
__device__ __forceinline__ void merge(GradientSums<float>& into, const GradientSums<float>& part) {
  into.dz += part.dz, into.dz_centered += part.dz_centered;
}

// The compiler cannot know that a run-time divisor is a power of two.
__device__ __forceinline__ int divide(int value, int power_of_two) { return value >> (__ffs(power_of_two) - 1); }

// A thread's place among the block's columns and rows; see cuda_tiling.h.
struct Seat {
  int column, row, rows;
  int row_lanes;  // from a lane to that of the next row
  int warp_rows;  // the rows of one column that share a warp

  __device__ __forceinline__ Seat(int columns, bool columns_adjacent) : rows(divide(kThreads, columns)) {
    const int thread = threadIdx.x;
    column = columns_adjacent ? thread & (columns - 1) : divide(thread, rows);
    row = columns_adjacent ? divide(thread, columns) : thread & (rows - 1);
    row_lanes = columns_adjacent ? columns : 1;
    warp_rows = columns_adjacent ? max(divide(kWarpLanes, columns), 1) : min(rows, kWarpLanes);
  }

  // How many of `count` things fall to this thread's row, when the rows take them in turn.
  __device__ __forceinline__ int iterations(int count) const {
    return count > row ? divide(count - row - 1, rows) + 1 : 0;
  }
};

// A butterfly over `count` lanes that lie `stride` apart. The first of them holds the result to use.
template <class Sum, int Size>
__device__ __forceinline__ void merge_lanes(Array<Sum, Size>& sums, int count, int stride) {
#pragma unroll 1
  for (int mask = stride; mask < count * stride; mask *= 2) {
    const Array<Sum, Size> other = gpu::shuffle_xor(sums, mask);
#pragma unroll
    for (int i = 0; i < Size; ++i) merge(sums[i], other[i]);
  }
}

// Each column has `Size` channels. Thread c returns channel c's sum over all rows, for c < channels. The whole block
// must call it, and pass a barrier before it calls it again.
template <class Sum, int Size>
__device__ __forceinline__ Sum merge_rows(Array<Sum, Size> sums, const Seat& seat, int channels) {
  auto& by_warp = gpu::shared<Array<Array<Sum, kMostTileChannels>, kWarps>>();
  merge_lanes(sums, seat.warp_rows, seat.row_lanes);
  if ((seat.row & (seat.warp_rows - 1)) == 0) {
#pragma unroll
    for (int i = 0; i < Size; ++i) by_warp[divide(seat.row, seat.warp_rows)][seat.column * Size + i] = sums[i];
  }
  __syncthreads();
  Sum total;
  if (int(threadIdx.x) < channels) {
#pragma unroll 1
    for (int warp = 0; warp < divide(seat.rows, seat.warp_rows); ++warp) merge(total, by_warp[warp][threadIdx.x]);
  }
  return total;
}

}  // namespace mmvto::norm::cuda
