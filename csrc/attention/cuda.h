// Attention over key spans on a GPU's tensor cores. The calls only enqueue work. Needs no CUDA header.
#pragma once

#include <map>
#include <string>

#include "attention/problem.h"
#include "cuda/device.h"

namespace mmvto::attention::cuda {

void forward(const Forward& problem, const gpu::Queue& queue);
void backward(const Backward& problem, const gpu::Queue& queue);

// Of the backward pass. The workspace need not be initialised.
int64_t workspace_floats(const Shape& shape, bool deterministic);

// For the static report: what a launch asks for, by the tiling in the kernel's name. Machine code does not record it.
std::map<std::string, int> shared_bytes();

}  // namespace mmvto::attention::cuda
