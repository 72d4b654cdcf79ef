// adaLN, GELU and the head norms on the CPU. Results do not depend on the number of threads.
//
// Python has checked every size and owns every buffer; no size is 0, and an absent tensor is null.
#pragma once

#include "norm/problem.h"

namespace mmvto::tokens {

using norm::PerChannel;

// stream = x + gate * branch, and y = layer_norm(stream) * (1 + scale) + shift, on dense [B, L, W] tensors.
struct AdaLN {
  int64_t samples, tokens, width;
  int64_t y_width;  // of y and grad_y, whose other columns are left alone
  DType dtype;
  float eps;
  PerChannel gate, scale, shift;
  const void* branch;  // optional; without it there is no gate, no stream to write and no grad_branch
  void* y;             // optional in the backward pass
};

struct AdaLNForward : AdaLN {
  const void* x;
  void* stream;
};

struct AdaLNBackward : AdaLN {
  const void *stream, *grad_y;
  const void* grad_stream;  // optional: the stream's gradient from elsewhere, added into grad_x
  void *grad_x, *grad_branch;
  float* grad_modulation;  // [B, 3, W]: of gate, scale and shift
};

// On dense tensors. Either result is optional.
struct Gelu {
  int64_t count;
  DType dtype;
  const void *x, *grad_y;
  void *y, *grad_x;
};

// A [B, L, H, D] tensor whose last axis is dense.
struct Heads {
  void* data;
  int64_t sample_stride, token_stride, head_stride;
};

// out = x * rsqrt(mean(x²) + eps) * exp(log_gain[head]). The backward pass works from `out`, and has no x.
struct HeadNorm {
  int64_t samples, tokens, heads, size;
  DType dtype;
  PerChannel log_gain;  // optional
  Heads out;
  float* rstds;  // [B, L, H]
};

struct HeadNormForward : HeadNorm {
  Heads x;
  float eps;
};

struct HeadNormBackward : HeadNorm {
  Heads grad_out, grad_x;
  float* dots;  // optional, [B, L, H]: each row's part of the gradient of log_gain
};

void run(const AdaLNForward& problem, int threads);
void run(const AdaLNBackward& problem, int threads);
void run(const Gelu& problem, int threads);
void run(const HeadNormForward& problem, int threads);
void run(const HeadNormBackward& problem, int threads);

// What one thread takes at a time: tokens [first, last) of one sample, or for GELU those elements.
struct Split {
  int64_t sample, first, last;
};

// The loops that touch every element. cpu_rows.cpp is compiled once for each instruction set.
// `modulation` is the sample's gate, 1 + scale and shift as [3, W], and `sums` the split's gradients of them.
struct RowKernels {
  void (*adaln_forward)(const AdaLNForward&, Split, const float* modulation);
  void (*adaln_backward)(const AdaLNBackward&, Split, const float* modulation, float* sums);
  void (*gelu)(const Gelu&, Split);
  void (*head_norm_forward)(const HeadNormForward&, Split, const float* gains);
  void (*head_norm_backward)(const HeadNormBackward&, Split, const float* gains);
};

extern const RowKernels rows_baseline, rows_avx2, rows_avx512, rows_avx512_bf16;

}  // namespace mmvto::tokens
