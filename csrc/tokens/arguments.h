// Runs the problems of cpu.h from what Python passes: addresses as integers, 0 for an absent tensor.
#pragma once

#include "norm/arguments.h"
#include "tokens/cpu.h"

namespace mmvto::tokens {

using norm::Address, norm::make_per_channel, norm::PerChannelArgument, norm::pointer;

// samples, tokens, width, y's width, dtype, eps; gate, scale and shift; branch, y
using AdaLNArgument =
    std::tuple<int64_t, int64_t, int64_t, int64_t, int, float, std::array<PerChannelArgument, 3>, Address, Address>;
// address, and the strides of samples, tokens and heads
using HeadsArgument = std::tuple<Address, int64_t, int64_t, int64_t>;
// samples, tokens, heads, size, dtype, log_gain, out, rstds
using HeadNormArgument =
    std::tuple<int64_t, int64_t, int64_t, int64_t, int, PerChannelArgument, HeadsArgument, Address>;

inline AdaLN make_adaln(const AdaLNArgument& problem) {
  const auto& [samples, tokens, width, y_width, dtype, eps, rows, branch, y] = problem;
  const PerChannel gate = make_per_channel(rows[0]), scale = make_per_channel(rows[1]),
                   shift = make_per_channel(rows[2]);
  return {samples, tokens, width, y_width, DType(dtype), eps, gate, scale, shift, pointer(branch), pointer(y)};
}

inline Heads make_heads(const HeadsArgument& heads) {
  const auto [address, sample_stride, token_stride, head_stride] = heads;
  return {pointer(address), sample_stride, token_stride, head_stride};
}

inline HeadNorm make_head_norm(const HeadNormArgument& problem) {
  const auto& [samples, tokens, heads, size, dtype, log_gain, out, rstds] = problem;
  return {
      samples, tokens, heads, size, DType(dtype), make_per_channel(log_gain), make_heads(out), pointer<float>(rstds)};
}

// Each `at` holds addresses in the order of the problem's own fields.

inline void adaln_forward_cpu(const AdaLNArgument& p, const std::array<Address, 2>& at, int threads) {
  run(AdaLNForward{make_adaln(p), pointer(at[0]), pointer(at[1])}, threads);
}

inline void adaln_backward_cpu(const AdaLNArgument& p, const std::array<Address, 6>& at, int threads) {
  run(AdaLNBackward{make_adaln(p), pointer(at[0]), pointer(at[1]), pointer(at[2]), pointer(at[3]), pointer(at[4]),
                    pointer<float>(at[5])},
      threads);
}

inline void gelu_cpu(int64_t count, int dtype, const std::array<Address, 4>& at, int threads) {
  run(Gelu{count, DType(dtype), pointer(at[0]), pointer(at[1]), pointer(at[2]), pointer(at[3])}, threads);
}

inline void head_norm_forward_cpu(const HeadNormArgument& p, const HeadsArgument& x, float eps, int threads) {
  run(HeadNormForward{make_head_norm(p), make_heads(x), eps}, threads);
}

inline void head_norm_backward_cpu(const HeadNormArgument& p, const HeadsArgument& grad_out,
                                   const HeadsArgument& grad_x, Address dots, int threads) {
  run(HeadNormBackward{make_head_norm(p), make_heads(grad_out), make_heads(grad_x), pointer<float>(dots)}, threads);
}

}  // namespace mmvto::tokens
