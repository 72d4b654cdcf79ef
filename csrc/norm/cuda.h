// film_group_norm on a GPU. The calls only enqueue work. Needs no CUDA header.
#pragma once

#include "cuda/device.h"
#include "norm/problem.h"

namespace mmvto::norm::cuda {

// Enough for either pass over a map of this shape at any address. The workspace need not be initialised.
int64_t workspace_bytes(const Shape& shape, int device);

void forward(const Forward& problem, void* workspace, const gpu::Queue& queue);
void backward(const Backward& problem, void* workspace, const gpu::Queue& queue);

}  // namespace mmvto::norm::cuda
