// Runs one of the emulator's tensor-core twins in one warp, on registers that the test fills.
#include "cuda/intrinsics.cuh"
#include "server.h"

using namespace mmvto;
using gpu::Accumulator;
using gpu::Operand;

template <class T>
void mma_kernel(const Operand* a, const uint32_t* b, Accumulator* c) {
  gpu::mma<T>(c[threadIdx.x], a[threadIdx.x], b[2 * threadIdx.x], b[2 * threadIdx.x + 1]);
}

template <bool Transpose>
void load_kernel(const uint4* rows, Operand* parts) {
  parts[threadIdx.x] = gpu::load_matrices<Transpose>(rows + threadIdx.x);
}

template <class... Pointers>
int64_t run(emulator::Call& call, void (*kernel)(Pointers...)) {
  cudaLaunchConfig_t config{};
  config.blockDim = gpu::kWarpLanes;
  const std::tuple<Pointers...> pointers{reinterpret_cast<Pointers>(call.read<uintptr_t>())...};
  return std::apply([&](auto... each) { return cudaLaunchKernelEx(&config, kernel, each...); }, pointers);
}

int main() {
  emulator::serve([](int function, emulator::Call& call) {
    if (function == 0) return run(call, mma_kernel<BFloat16>);
    if (function == 1) return run(call, mma_kernel<Float16>);
    return run(call, function == 2 ? load_kernel<false> : load_kernel<true>);
  });
}
