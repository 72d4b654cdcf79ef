// Each tensor-core wrapper of csrc/cuda/intrinsics.cuh in a kernel `ours_*`, beside CuTe's in a kernel `theirs_*`.
#include <cute/arch/copy_sm75.hpp>
#include <cute/arch/copy_sm80.hpp>
#include <cute/arch/mma_sm80.hpp>

#include "cuda/intrinsics.cuh"

using namespace mmvto;
using gpu::Accumulator;
using gpu::Operand;

#define PAIR(name, ours, ...) \
  KERNEL(ours_##name, ours)   \
  KERNEL(theirs_##name, __VA_ARGS__)
#define KERNEL(name, ...)                                                                                              \
  extern "C" __global__ void name(Operand a, Operand b, Accumulator c, const uint4* from, bool wanted, Operand* a_out, \
                                  Accumulator* c_out) {                                                                \
    [[maybe_unused]] uint4* const row = &gpu::dynamic_shared<uint4>() + threadIdx.x;                                   \
    __VA_ARGS__;                                                                                                       \
    *a_out = a, *c_out = c;                                                                                            \
  }
#define MMA_OPERANDS c[0], c[1], c[2], c[3], a[0], a[1], a[2], a[3], b[0], b[1], c[0], c[1], c[2], c[3]
#define LOAD_OPERANDS *reinterpret_cast<cute::uint128_t*>(row), a[0], a[1], a[2], a[3]

PAIR(bfloat16, gpu::mma<BFloat16>(c, a, b[0], b[1]), cute::SM80_16x8x16_F32BF16BF16F32_TN::fma(MMA_OPERANDS))
PAIR(float16, gpu::mma<Float16>(c, a, b[0], b[1]), cute::SM80_16x8x16_F32F16F16F32_TN::fma(MMA_OPERANDS))
PAIR(plain, a = gpu::load_matrices<false>(row), cute::SM75_U32x4_LDSM_N::copy(LOAD_OPERANDS))
PAIR(transposed, a = gpu::load_matrices<true>(row), cute::SM75_U16x8_LDSM_T::copy(LOAD_OPERANDS))
PAIR(copy, gpu::copy_async(row, from, wanted), cute::SM80_CP_ASYNC_CACHEGLOBAL_ZFILL<uint4>::copy(*from, *row, wanted))
