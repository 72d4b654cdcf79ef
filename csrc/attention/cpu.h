// Dense flash attention on the CPU. Python picks the calls that skip absent garments, as it does for a library.
#pragma once

#include "dtype.h"

namespace mmvto::attention::cpu {

// Every size is at least 1.
struct Shape {
  int64_t samples, queries, keys, heads, head_size;
};

// A tensor as [sample, token, head, D], with D contiguous. The strides are in elements.
struct View {
  void* data;
  DType dtype;
  int64_t sample_stride, token_stride, head_stride;
};

struct Problem {
  Shape shape;
  float scale;
  View q, k, v, out;
  float* lse;  // [B, H, Lq]
  int parts;   // that a head's queries are cut into going forward, and its keys going backward
};

// Each part writes its own share of q's gradient, so `grad_q` has `parts` times the samples, part by part.
struct Backward : Problem {
  View grad_out, grad_q, grad_k, grad_v;
};

// How a call is spread over threads. The workspace need not be initialised.
struct Partition {
  int threads, parts;
  int64_t workspace_floats;
};

Partition partition(const Shape& shape, DType dtype, bool backward, int most_threads);
void forward(const Problem& problem, int threads, float* workspace);
void backward(const Backward& problem, int threads, float* workspace);

}  // namespace mmvto::attention::cpu
