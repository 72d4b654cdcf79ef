// Builds the problems of problem.h from what Python passes: addresses as integers, 0 for an absent tensor.
#pragma once

#include <array>
#include <tuple>

#include "conv/problem.h"

namespace mmvto::conv {

// address, dtype, [N, H, W, C], the coefficients' address
using MapArgument = std::tuple<uintptr_t, int, std::array<int64_t, 4>, uintptr_t>;
// address, dtype, PyTorch's shape, channels_last
using WeightArgument = std::tuple<uintptr_t, int, std::array<int64_t, 4>, bool>;
// dtype, whether the conv is transposed, the weight, the maps in, out, residual, x and activated, bias, statistics
using ConvolutionArgument = std::tuple<int, bool, WeightArgument, std::array<MapArgument, 5>, uintptr_t, uintptr_t>;
// dtype, the gradient, in, grad_out, adds
using WeightGradientArgument = std::tuple<int, WeightArgument, MapArgument, MapArgument, bool>;

// the addresses of the input's peaks, the output's peaks and the grids, and how many grids there are
using RoundingArgument = std::tuple<uintptr_t, uintptr_t, uintptr_t, int64_t>;

template <class Problem>
Problem with_rounding(Problem problem, const RoundingArgument& rounding) {
  const auto& [inputs, outputs, grids, count] = rounding;
  problem.rounding = {reinterpret_cast<float*>(inputs), reinterpret_cast<float*>(outputs),
                      reinterpret_cast<float*>(grids), count};
  return problem;
}

inline Map make_map(const MapArgument& map) {
  const auto& [address, dtype, shape, coefficients] = map;
  return {reinterpret_cast<void*>(address),      DType(dtype), shape[0], shape[1], shape[2], shape[3],
          reinterpret_cast<float*>(coefficients)};
}

inline Weight make_weight(const WeightArgument& weight) {
  const auto& [address, dtype, shape, channels_last] = weight;
  const int64_t inputs = shape[1], taps = shape[2] * shape[3];
  return {reinterpret_cast<void*>(address), DType(dtype), channels_last, taps, inputs * taps, channels_last ? 1 : taps,
          channels_last ? inputs : 1};
}

inline Convolution make_convolution(const ConvolutionArgument& problem) {
  const auto& [dtype, transposed, given, maps, bias, statistics] = problem;
  Weight weight = make_weight(given);
  if (transposed) std::swap(weight.output_stride, weight.input_stride);
  const int size = int(std::get<2>(given)[2]), spread = transposed && size == 2 ? 2 : 1;
  return {DType(dtype),
          {size / spread},
          spread,
          transposed && size == 3,
          make_map(maps[0]),
          make_map(maps[1]),
          weight,
          reinterpret_cast<float*>(bias),
          make_map(maps[2]),
          make_map(maps[3]),
          make_map(maps[4]),
          reinterpret_cast<float*>(statistics)};
}

inline WeightGradient make_weight_gradient(const WeightGradientArgument& problem) {
  const auto& [dtype, grad, in, grad_out, adds] = problem;
  return {DType(dtype), {int(std::get<2>(grad)[2])}, make_map(in), make_map(grad_out), make_weight(grad), adds};
}

}  // namespace mmvto::conv
