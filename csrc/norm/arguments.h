// Builds the problems of problem.h from what Python passes: addresses as integers, 0 for an absent tensor.
#pragma once

#include <array>
#include <tuple>

#include "norm/problem.h"

namespace mmvto::norm {

using Address = uintptr_t;
// samples, channels, pixels, groups, channels_last, dtype
using ShapeArgument = std::tuple<int64_t, int64_t, int64_t, int64_t, bool, int>;
// address, dtype, sample stride
using PerChannelArgument = std::tuple<Address, int, int64_t>;
using ParametersArgument = std::array<PerChannelArgument, 5>;

template <class T = void>
T* pointer(Address address) {
  return reinterpret_cast<T*>(address);
}

inline Shape make_shape(const ShapeArgument& shape) {
  const auto [samples, channels, pixels, groups, channels_last, dtype] = shape;
  return {samples, channels, pixels, groups, channels_last, DType(dtype)};
}

inline PerChannel make_per_channel(const PerChannelArgument& parameter) {
  const auto [address, dtype, sample_stride] = parameter;
  return {pointer(address), DType(dtype), sample_stride};
}

inline Parameters make_parameters(const ParametersArgument& t) {
  const auto at = [&](int index) { return make_per_channel(t[index]); };
  return {at(0), at(1), at(2), at(3), at(4)};
}

// shape, parameters, silu, eps, addresses in the order of `Forward`
using ForwardArgument = std::tuple<ShapeArgument, ParametersArgument, bool, float, std::array<Address, 4>>;

inline Forward make_forward(const ForwardArgument& problem) {
  const auto& [shape, parameters, silu, eps, at] = problem;
  return {make_shape(shape), make_parameters(parameters), silu,           eps,
          pointer(at[0]),    pointer<float>(at[1]),       pointer(at[2]), pointer<float>(at[3])};
}

// shape, parameters, silu, addresses in the order of `Backward`, gradients
using BackwardArgument =
    std::tuple<ShapeArgument, ParametersArgument, bool, std::array<Address, 7>, ParametersArgument>;

inline Backward make_backward(const BackwardArgument& problem) {
  const auto& [shape, parameters, silu, at, grads] = problem;
  return {make_shape(shape), make_parameters(parameters), silu,
          pointer(at[0]),    pointer<float>(at[1]),       pointer(at[2]),
          pointer(at[3]),    pointer<float>(at[4]),       pointer(at[5]),
          pointer(at[6]),    make_parameters(grads)};
}

// shape, bias, addresses in the order of `Add`
using AddArgument = std::tuple<ShapeArgument, PerChannelArgument, std::array<Address, 4>>;

inline Add make_add(const AddArgument& problem) {
  const auto& [shape, bias, at] = problem;
  return {make_shape(shape),      pointer(at[0]), pointer(at[1]),
          make_per_channel(bias), pointer(at[2]), pointer<float>(at[3])};
}

}  // namespace mmvto::norm
