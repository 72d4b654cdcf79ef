// 3×3 convs on Hopper. A call repeats bit for bit on one model of GPU.
//
// Every map has the operands' 16-bit dtype, starts at a multiple of 16 bytes, and has a multiple of 8 channels. So has
// the weight, which is channels-last. Its gradient may have any dtype and either format.
#pragma once

#include "conv/problem.h"
#include "cuda/device.h"

namespace mmvto::conv::cuda {

void convolve(const Convolution& problem, const gpu::Queue& queue, const Allocate& allocate);
// Its input has no coefficients: `convolve` can write the activated map for it.
void weight_gradient(const WeightGradient& problem, const gpu::Queue& queue, const Allocate& allocate);

}  // namespace mmvto::conv::cuda
