// Convs on the CPU. A call repeats bit for bit, and only the weight gradient depends on the number of threads.
#pragma once

#include "conv/problem.h"

namespace mmvto::conv {

void convolve(const Convolution& problem, int threads, const Allocate& allocate);
void weight_gradient(const WeightGradient& problem, int threads, const Allocate& allocate);

// FLOP/s of the instruction that multiplies such operands, timed on registers alone: the limit of any matmul.
double peak_flops(DType dtype, int threads);

}  // namespace mmvto::conv
