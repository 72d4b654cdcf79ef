// The loops that touch every element. cpu_sweeps.cpp is compiled once for each instruction set.
//
// A sweep sees a flat run of elements whose coefficients repeat every `period` elements, a whole number of vectors.
// That one shape serves both memory formats and any channel count: channels-last repeats the C channels' coefficients
// until they fill whole vectors, and contiguous repeats one channel's.
#pragma once

#include "norm/problem.h"

namespace mmvto::norm::cpu {

constexpr int64_t kWidestVector = 32;

struct Run {
  int64_t first, count, period;
};

// Each array holds `period` values.
struct Lanes {
  float *center, *gain, *offset, *slope, *intercept;
  float *pivot, *first_block, *second_block;  // scratch for fp32 sums over a few periods
  double *first_sum, *second_sum;             // the results of a reducing sweep, which come in as 0
};

struct Sweeps {
  // Sums of x and x².
  void (*moments)(const Forward&, const Run&, const Lanes&);
  // Writes x + other + offset, and sums that and its square.
  void (*add)(const Add&, const Run&, const Lanes&);
  void (*normalize)(const Forward&, const Run&, const Lanes&);
  // Sums of dz and dz * (x - center). Writes y if it is asked for.
  void (*gradient_sums)(const Backward&, const Run&, const Lanes&);
  void (*input_gradient)(const Backward&, const Run&, const Lanes&);
};

extern const Sweeps sweeps_baseline, sweeps_avx2, sweeps_avx512, sweeps_avx512_bf16;

}  // namespace mmvto::norm::cpu
