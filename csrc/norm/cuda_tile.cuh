// A block's tile, and one thread's walk through it. cuda_tiling.h describes the arrangement.
#pragma once

#include "norm/cuda_reduce.cuh"

namespace mmvto::norm::cuda {

// Offsets are in elements, and 64 bits wide.
struct Walk {
  int64_t start, stride;
  int iterations;

  // The second sweep starts where the first one ended, because that part is still in cache.
  __device__ __forceinline__ Walk backwards() const { return {start + (iterations - 1) * stride, -stride, iterations}; }
};

// Calls use(at, load(at)) at every iteration. `InFlight` loads go out before the first is used, to cover their latency.
template <int InFlight, class Load, class Use>
__device__ __forceinline__ void sweep(const Walk& walk, Load load, Use use) {
  int64_t at = walk.start;
#pragma unroll 1
  for (int left = walk.iterations; left > 0; left -= InFlight, at += InFlight * walk.stride) {
    Array<decltype(load(at)), InFlight> loaded;
#pragma unroll
    for (int i = 0; i < InFlight; ++i) {
      if (i < left) loaded[i] = load(at + i * walk.stride);
    }
#pragma unroll
    for (int i = 0; i < InFlight; ++i) {
      if (i < left) use(at + i * walk.stride, loaded[i]);
    }
  }
}

// The total of the partial sums that `load` finds along a walk.
template <class Load>
__device__ __forceinline__ auto merge_along(const Walk& walk, Load load) {
  decltype(load(0)) total;
  sweep<4>(walk, load, [&](int64_t, const auto& part) { merge(total, part); });
  return total;
}

template <int Width>
struct Tile {
  Seat seat;
  bool channels_last;
  int64_t sample, split, first_channel;
  int channels;
  int own_channel;  // the thread's first, counted from the tile's
  Walk walk;

  __device__ __forceinline__ Tile(const Shape& shape, const Tiling& tiling, int64_t block)
      : seat(tiling.columns, shape.channels_last), channels_last(shape.channels_last) {
    const int64_t strip = block / tiling.splits;
    split = block - strip * tiling.splits;
    sample = strip / tiling.tiles_across;
    first_channel = (strip - sample * tiling.tiles_across) * tiling.tile_channels;
    channels = int(min(shape.channels - first_channel, int64_t{tiling.tile_channels}));

    own_channel = channels_last ? seat.column * Width : seat.column;
    const bool idle = own_channel >= channels;
    if (idle) own_channel = 0;  // so that it can read coefficients like the rest
    const int64_t channel = first_channel + own_channel;
    const int64_t vectors = channels_last ? shape.pixels : shape.pixels / Width;
    const int64_t first = split * tiling.split_vectors, count = min(vectors - first, tiling.split_vectors);
    const int64_t pitch = channels_last ? shape.channels : Width;
    const int64_t origin = sample * shape.channels * shape.pixels + (channels_last ? channel : channel * shape.pixels);
    walk = {origin + (first + seat.row) * pitch, seat.rows * pitch, idle ? 0 : seat.iterations(int(count))};
  }

  // read(c) for each element of the thread's vectors, where c is the element's channel, counted from the tile's first.
  template <class Read>
  __device__ __forceinline__ auto for_elements(Read read) const {
    Array<decltype(read(0)), Width> values;
#pragma unroll
    for (int i = 0; i < Width; ++i) values[i] = read(own_channel + (channels_last ? i : 0));
    return values;
  }

  // From each thread's sums, one for each element of its vectors, to channel c's sum in thread c.
  template <class Sum>
  __device__ __forceinline__ Sum merge_threads(Array<Sum, Width> sums) const {
    if (Width > 1 && channels_last) return merge_rows(sums, seat, channels);
#pragma unroll
    for (int i = 1; i < Width; ++i) merge(sums[0], sums[i]);
    return merge_rows(Array<Sum, 1>{sums[0]}, seat, channels);
  }
};

// No activation is a SiLU whose gate stays open. That costs one select where a template would double the kernels to
// build, and a branch would keep a vector's elements from overlapping.
__device__ __forceinline__ Activation<float> activate_at(float centered, float gain, float offset, bool silu) {
  return activate<true>(pre_activation(centered, gain, offset), [&](float z) {
    const float gate = gpu::fast_sigmoid(z);
    return silu ? gate : 1.0f;
  });
}

}  // namespace mmvto::norm::cuda
