// What the Hopper convs do beside their matmuls: the norm before one, and the two epilogues.
//
// Channels run down the matmul's rows. So a thread holds two channels of many pixels, and a channel's sums need no
// exchange between threads until the block ends.
#pragma once

#include "conv/cuda_tiles.cuh"
#include "cuda/vector.cuh"
#include "norm/math.h"

namespace mmvto::conv::cuda {

constexpr int kVectorChannels = 8;

template <class T>
using Channels = Vector<T, kVectorChannels>;

// One channel of a map that has coefficients. Past the last channel it gives 0.
struct ChannelNorm {
  float center, gain, offset;

  static __device__ __forceinline__ ChannelNorm of(const Map& map, int sample, int channel) {
    if (channel >= map.channels) return {};
    const auto row = [&](int index) {
      return map.coefficients[(index * map.samples + sample) * map.channels + channel];
    };
    return {row(norm::kCenter), row(norm::kGain), row(norm::kOffset)};
  }

  __device__ __forceinline__ norm::Activation<float> operator()(float x) const {
    return norm::activate<true>(norm::pre_activation(x - center, gain, offset),
                                [](float z) { return fast_sigmoid(z); });
  }
};

struct VectorNorm {
  Array<ChannelNorm, kVectorChannels> norms;

  __device__ __forceinline__ VectorNorm(const Map& map, int sample, int first_channel) {
#pragma unroll
    for (int i = 0; i < kVectorChannels; ++i) norms[i] = ChannelNorm::of(map, sample, first_channel + i);
  }

  template <class T>
  __device__ __forceinline__ Array<float, kVectorChannels> operator()(const Channels<T>& x) const {
    Array<float, kVectorChannels> activated;
#pragma unroll
    for (int i = 0; i < kVectorChannels; ++i) activated[i] = norms[i](x[i]).value;
    return activated;
  }
};

template <class T>
__device__ __forceinline__ float half_of(uint32_t pair, int index) {
  return to_float(T{uint16_t(pair >> 16 * index)});
}

// What a block leaves for each channel, to be merged with the other blocks'.
struct alignas(16) Partial {
  float pivot, count, first, second;
};

// An epilogue serves one channel. It takes two pixels' sums, and their pair from the map that it `reads`, and returns
// the pair to store. `inside` tells which of the two pixels exist.

// out = sum + bias + residual. The partial sums the stored values' deviations from a pivot, and their squares: the
// pivot is the block's first value, so data far from 0 cancels nothing.
template <class T>
struct ForwardEpilogue {
  using Type = T;
  static constexpr bool kIsBackward = false;
  float bias, pivot = 0;

  static MMVTO_INLINE const Map& reads(const Convolution& p) { return p.residual; }

  __device__ __forceinline__ ForwardEpilogue(const Convolution& p, int, int channel)
      : bias(p.bias && channel < p.out.channels ? p.bias[channel] : 0) {}

  // The tile's corner always exists, and the first of each four lanes has it.
  __device__ __forceinline__ void choose_pivot(float sum, uint32_t residual) {
    const float value = to_float(from_float<T>(sum + bias + half_of<T>(residual, 0)));
    pivot = first_lanes(value, 4);
  }

  __device__ __forceinline__ uint32_t operator()(float2 sums, uint32_t residual, Array<bool, 2> inside,
                                                 float2& totals) {
    const uint32_t out =
        round_pair<T>(sums.x + bias + half_of<T>(residual, 0), sums.y + bias + half_of<T>(residual, 1));
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const float deviation = half_of<T>(out, i) - pivot;
      if (inside[i]) totals.x += deviation, totals.y += deviation * deviation;
    }
    return out;
  }

  struct Merged {
    norm::Moments<float> moments;  // about `origin`

    static __device__ __forceinline__ Merged of(const Partial& part, float origin) {
      const float drift = part.first / part.count, deviations = part.second - drift * part.first;
      return {{part.count, part.pivot - origin + drift, deviations < 0 ? 0 : deviations}};
    }

    __device__ __forceinline__ void merge(const Merged& other) { moments.merge(other.moments); }

    __device__ __forceinline__ void store(const Convolution& p, int64_t sample, int channel, float origin) const {
      p.statistics[sample * p.out.channels + channel] = origin + moments.mean;
      p.statistics[(p.out.samples + sample) * p.out.channels + channel] = moments.variance();
    }
  };
};

// out = dz = sum · silu'(z). The partial sums dz and dz · (x − center).
template <class T>
struct NormGradientEpilogue {
  using Type = T;
  static constexpr bool kIsBackward = true;
  static constexpr float pivot = 0;
  ChannelNorm norm;

  static MMVTO_INLINE const Map& reads(const Convolution& p) { return p.x; }

  __device__ __forceinline__ NormGradientEpilogue(const Convolution& p, int sample, int channel)
      : norm(ChannelNorm::of(p.x, sample, channel)) {}

  __device__ __forceinline__ void choose_pivot(float, uint32_t) {}

  __device__ __forceinline__ uint32_t operator()(float2 sums, uint32_t x, Array<bool, 2> inside, float2& totals) {
    float dz[] = {sums.x, sums.y};
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      dz[i] *= norm(half_of<T>(x, i)).derivative;
      if (inside[i]) totals.x += dz[i], totals.y += dz[i] * (half_of<T>(x, i) - norm.center);
    }
    return round_pair<T>(dz[0], dz[1]);
  }

  struct Merged {
    float dz = 0, dz_centered = 0;

    static __device__ __forceinline__ Merged of(const Partial& part, float) { return {part.first, part.second}; }

    __device__ __forceinline__ void merge(const Merged& other) { dz += other.dz, dz_centered += other.dz_centered; }

    __device__ __forceinline__ void store(const Convolution& p, int64_t sample, int channel, float) const {
      p.statistics[2 * sample * p.out.channels + channel] = dz;
      p.statistics[(2 * sample + 1) * p.out.channels + channel] = dz_centered;
    }
  };
};

// One warp merges the [N, C, splits] partials of one sample and channel, in a fixed order.
template <class Epilogue>
__global__ void statistics_finalize(int64_t first_block, const Convolution p, const Partial* partials, int splits) {
  using Merged = typename Epilogue::Merged;
  const int64_t index = (first_block + blockIdx.x) * kWarpgroupWarps + threadIdx.x / kWarpLanes;
  const int lane = threadIdx.x % kWarpLanes;
  partials += index * splits;
  const float origin = partials->pivot;
  Merged total;
  for (int split = lane; split < splits; split += kWarpLanes) total.merge(Merged::of(partials[split], origin));
  for (int mask = 1; mask < kWarpLanes; mask *= 2) total.merge(shuffle_xor(total, mask));
  if (lane == 0) total.store(p, index / p.out.channels, int(index % p.out.channels), origin);
}

}  // namespace mmvto::conv::cuda
