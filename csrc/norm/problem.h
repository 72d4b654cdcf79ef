// What Python hands to a norm kernel. Python has checked every size and owns every buffer; no size is 0.
#pragma once

#include "dtype.h"

namespace mmvto::norm {

// Every feature map of one call is dense and has this shape, dtype and memory format. Its address need only suit its
// dtype.
struct Shape {
  int64_t samples, channels, pixels, groups;
  bool channels_last;  // [N, P, C] in memory, or else [N, C, P]
  DType dtype;

  MMVTO_INLINE int64_t group_size() const { return channels / groups; }
};

// An optional [N, C] parameter in any float dtype. A sample stride of 0 gives every sample the same row.
struct PerChannel {
  void* data;
  DType dtype;
  int64_t sample_stride;

  MMVTO_INLINE float get(int64_t sample, int64_t channel, float if_absent) const {
    if (!data) return if_absent;
    const int64_t at = sample * sample_stride + channel;
    return with_type(dtype, [&](auto type) { return to_float(static_cast<const decltype(type)*>(data)[at]); });
  }

  MMVTO_INLINE void set(int64_t sample, int64_t channel, float value) const {
    if (!data) return;
    const int64_t at = sample * sample_stride + channel;
    with_type(dtype, [&](auto type) { static_cast<decltype(type)*>(data)[at] = from_float<decltype(type)>(value); });
  }
};

struct Parameters {
  PerChannel weight, bias, scale, shift, pre_bias;
};

// The rows of the fp32 [5, N, C] coefficients that the forward pass leaves for the backward pass; see math.h.
enum CoefficientRow { kCenter, kGain, kOffset, kRstd, kChannelMean, kCoefficientRows };

// The rows of the fp32 [2, N, C] moments: each channel's mean and biased variance over its pixels.
enum MomentRow { kMean, kVariance };

MMVTO_INLINE int64_t statistic_index(const Shape& shape, int row, int64_t sample, int64_t channel) {
  return (row * shape.samples + sample) * shape.channels + channel;
}

struct Forward {
  Shape shape;
  Parameters parameters;
  bool silu;
  float eps;
  const void* x;
  const float* moments;  // of x, if they are known already: the statistics pass is skipped
  void* y;               // optional
  float* coefficients;
};

struct Backward {
  Shape shape;
  Parameters parameters;
  bool silu;
  const void* x;
  const float* coefficients;
  const void* grad_y;
  const void* grad_residual;  // optional: x's gradient from elsewhere, added into grad_x
  const float* sums;          // optional, [N, 2, C]: the sums of math.h. The CPU then skips their pass, and so y
  void* grad_x;               // optional
  void* y;                    // optional: the forward result again, for the weight gradient of the next layer
  Parameters grads;           // each optional, with one row for each sample; Python sums the rows of a shared one
};

// sum = x + other + bias, and the moments of the rounded sum. `shape.groups` is not used.
struct Add {
  Shape shape;
  const void* x;
  const void* other;
  PerChannel bias;
  void* sum;
  float* moments;
};

}  // namespace mmvto::norm
