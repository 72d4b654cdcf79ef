// The maths of film_group_norm, shared by the CPU and CUDA kernels.
//
// Everything but x is constant over the pixels of one (sample, channel), so it folds into three coefficients:
//
//   z = (x - center) * gain + offset      center = mean - pre_bias
//   y = activation(z)                     gain   = rstd * weight * (1 + scale)
//                                         offset = bias * (1 + scale) + shift
//
// Subtracting the center first keeps the digits of an x that lies far from 0. The backward pass needs two sums over
// the pixels, of dz and of dz * (x - center). Every parameter's gradient follows from them, and so does
//
//   dx = dz * gain + (x - center) * slope + intercept
//
// where slope and intercept are the group's: the paths through its variance and through its mean.
#pragma once

#include <cmath>

#include "norm/problem.h"

namespace mmvto::norm {

// Per element. V is float or a vector of floats, and `sigmoid` is the fastest one that the target has.

template <class V>
MMVTO_INLINE V pre_activation(V centered, V gain, V offset) {
  return centered * gain + offset;
}

template <class V>
struct Activation {
  V value, derivative;
};

template <bool Silu, class V, class Sigmoid>
MMVTO_INLINE Activation<V> activate(V z, Sigmoid sigmoid) {
  if constexpr (Silu) {
    const V gate = sigmoid(z), value = z * gate;
    return {value, value * (1.0f - gate) + gate};
  } else {
    return {z, V{} + 1.0f};
  }
}

template <class V>
MMVTO_INLINE V input_gradient(V dz, V centered, V gain, V slope, V intercept) {
  return dz * gain + (centered * slope + intercept);
}

// Per channel and per group. R is double on the CPU and float on the GPU.

// The mean and the sum of squared deviations of `count` values. Two of them merge without cancellation.
template <class R>
struct Moments {
  R count = 0, mean = 0, deviations = 0;

  MMVTO_INLINE void merge(const Moments& other) {
    if (other.count == 0) return;
    const R total = count + other.count, distance = other.mean - mean, share = other.count / total;
    mean += distance * share;
    deviations += other.deviations + distance * distance * count * share;
    count = total;
  }

  MMVTO_INLINE R variance() const { return deviations / count; }
};

// What one channel adds to its group, whose count is in channels.
template <class R>
MMVTO_INLINE Moments<R> channel_share(const Forward& p, int64_t sample, int64_t channel, R mean, R variance) {
  return {1, mean + p.parameters.pre_bias.get(sample, channel, 0), variance};
}

struct Coefficients {
  float center, gain, offset, rstd, channel_mean;
};

template <class R>
MMVTO_INLINE Coefficients fold(const Forward& p, int64_t sample, int64_t channel, R mean, const Moments<R>& group) {
  const Parameters& in = p.parameters;
  const R rstd = 1 / std::sqrt(group.variance() + p.eps), film = 1 + R(in.scale.get(sample, channel, 0));
  return {
      float(group.mean - in.pre_bias.get(sample, channel, 0)),
      float(rstd * in.weight.get(sample, channel, 1) * film),
      float(in.bias.get(sample, channel, 0) * film + in.shift.get(sample, channel, 0)),
      float(rstd),
      float(mean),
  };
}

MMVTO_INLINE void store_coefficients(const Forward& p, int64_t sample, int64_t channel, const Coefficients& c) {
  const auto at = [&](int row) -> float& { return p.coefficients[statistic_index(p.shape, row, sample, channel)]; };
  at(kCenter) = c.center, at(kGain) = c.gain, at(kOffset) = c.offset;
  at(kRstd) = c.rstd, at(kChannelMean) = c.channel_mean;
}

MMVTO_INLINE Coefficients load_coefficients(const Backward& p, int64_t sample, int64_t channel) {
  const auto at = [&](int row) { return p.coefficients[statistic_index(p.shape, row, sample, channel)]; };
  return {at(kCenter), at(kGain), at(kOffset), at(kRstd), at(kChannelMean)};
}

// The two sums of the backward pass, over one channel's pixels.
template <class R>
struct GradientSums {
  R dz = 0, dz_centered = 0;
};

// Linear in the sums, so a group's is the total of its channels' `correction_share`.
template <class R>
struct Correction {
  R slope = 0, intercept = 0;

  MMVTO_INLINE void add(const Correction& other) { slope += other.slope, intercept += other.intercept; }
};

template <class R>
MMVTO_INLINE Correction<R> correction_share(const Shape& shape, const Coefficients& c, const GradientSums<R>& sums) {
  const R per_element = -R(c.gain) / R(shape.pixels * shape.group_size());
  return {sums.dz_centered * c.rstd * per_element * c.rstd, sums.dz * per_element};
}

template <class R>
MMVTO_INLINE void store_parameter_gradients(const Backward& p, int64_t sample, int64_t channel, const Coefficients& c,
                                            const GradientSums<R>& sums, const Correction<R>& group) {
  const Parameters& in = p.parameters;
  const R film = 1 + R(in.scale.get(sample, channel, 0)), dz_normalized = sums.dz_centered * c.rstd;
  const R weight = in.weight.get(sample, channel, 1), bias = in.bias.get(sample, channel, 0);
  p.grads.weight.set(sample, channel, float(dz_normalized * film));
  p.grads.bias.set(sample, channel, float(sums.dz * film));
  p.grads.scale.set(sample, channel, float(dz_normalized * weight + sums.dz * bias));
  p.grads.shift.set(sample, channel, float(sums.dz));
  // The sum of dx over the pixels, with no pass over them.
  const R mean_correction = (R(c.channel_mean) - c.center) * group.slope + group.intercept;
  p.grads.pre_bias.set(sample, channel, float(sums.dz * c.gain + mean_correction * R(p.shape.pixels)));
}

}  // namespace mmvto::norm
