// What Python hands to a conv kernel. Python has checked every size and owns every buffer; no size is 0.
#pragma once

#include <functional>

#include "dtype.h"

namespace mmvto::conv {

// From a count of floats to the address of uninitialised memory on a cache line, which outlives the call's work.
using Allocate = std::function<uintptr_t(int64_t)>;

// A contiguous [N, H, W, C] feature map. If it has the [5, N, C] coefficients of norm/math.h, it stands for the SiLU of
// its norm. `data` is null for an absent one.
struct Map {
  void* data;
  DType dtype;
  int64_t samples, height, width, channels;
  const float* coefficients;

  MMVTO_INLINE int64_t offset(int64_t sample, int64_t row, int64_t column) const {
    return ((sample * height + row) * width + column) * channels;
  }
};

// [outputs, inputs, taps], where a tap is a place in the kernel. Channels-last, the taps come before the inputs.
struct Weight {
  void* data;
  DType dtype;
  bool channels_last;
  int64_t taps, output_stride, input_stride, tap_stride;
};

// Each position of a grid reads `size` × `size` pixels of the input. They overlap if size is 3, and are padded then.
struct Window {
  int size;

  MMVTO_INLINE int stride() const { return size == 2 ? 2 : 1; }
  MMVTO_INLINE int padding() const { return size == 3; }
  MMVTO_INLINE int64_t span(int64_t positions) const { return (positions - 1) * stride() + size; }
};

// How operands become int8; `mmvto_fast/ops/conv/int8_reference.py` has the formulas. A conv has the [C] peaks of its
// weight, and [4, count] grids for each sample or each pixel. A weight gradient has the [N, C] peaks of its two maps.
struct Rounding {
  const float *input_peaks = nullptr, *output_peaks = nullptr, *grids = nullptr;
  int64_t grid_count = 0;
};

// A forward pass or an input gradient: the latter is the conv with the weight's axes swapped and its taps reversed. The
// transpose of a 2×2 conv at stride 2 is four 1×1 convs, each of which writes one pixel of every 2×2 in the result.
struct Convolution {
  DType dtype;  // of the operands
  Window window;
  int spread;  // 2 for those four convs, and 1 otherwise
  bool reverses_taps;
  Map in, out;
  Weight weight;

  // Going forward, out = sum + bias + residual, and `statistics` are its [2, N, C] mean and variance.
  // Going backward into a norm of x, out = dz = sum · silu'(z), and they are [N, 2, C] sums of dz and dz · (x −
  // center). A GPU can also write the SiLU of that norm to `activated`.
  const float* bias;
  Map residual, x, activated;
  float* statistics;
  Rounding rounding = {};
};

// grad[output, input, tap] = Σ grad_out[position, output] · in[the tap's pixel for that position, input]
struct WeightGradient {
  DType dtype;
  Window window;
  Map in, grad_out;
  Weight grad;
  bool adds;
  Rounding rounding = {};
};

}  // namespace mmvto::conv
