// What the launchers of both passes share.
#pragma once

#include <stdexcept>
#include <type_traits>

#include "attention/problem.h"

namespace mmvto::attention::cuda {

// 256 threads on a multiprocessor, in one block or two, leave each all its 255 registers.
#define MMVTO_ATTENTION_KERNEL __global__ void __launch_bounds__(Tiling::kThreads, 256 / Tiling::kThreads)

// Calls `function(T{}, head_size)` with the element type, and with the head size as a compile-time constant.
template <class Function>
void with_type_and_head_size(const Problem& p, Function function) {
  const auto with_head_size = [&](auto type) {
    if (p.shape.head_size == 64) return function(type, std::integral_constant<int, 64>{});
    if (p.shape.head_size == 128) return function(type, std::integral_constant<int, 128>{});
    throw std::invalid_argument("the CUDA attention kernels need a head size of 64 or 128");
  };
  if (p.dtype == DType::bfloat16) return with_head_size(BFloat16{});
  if (p.dtype == DType::float16) return with_head_size(Float16{});
  throw std::invalid_argument("the CUDA attention kernels need bfloat16 or float16");
}

}  // namespace mmvto::attention::cuda
