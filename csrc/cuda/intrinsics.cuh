// Everything that only a GPU can do, behind small wrappers. tests/cuda/emulator has twins of this file and of
// hopper.cuh only, so the rest of the device code runs in the tests as it is written.
#pragma once

#include <cuda_runtime.h>

#include <type_traits>

#include "cuda/array.cuh"
#include "dtype.h"

namespace mmvto::gpu {

// The block's one T in shared memory. It starts undefined, whatever T's constructor does.
template <class T>
__device__ __forceinline__ T& shared() {
  __shared__ __align__(16) unsigned char bytes[sizeof(T)];
  return *reinterpret_cast<T*>(bytes);
}

// The same for a T that the launch makes room for, which may be over 48 KB.
template <class T>
__device__ __forceinline__ T& dynamic_shared() {
  extern __shared__ __align__(128) unsigned char dynamic_bytes[];
  return *reinterpret_cast<T*>(dynamic_bytes);
}

// Plain accesses to shared memory by a whole warp, named so that the twin can count their bank conflicts.
template <class T>
__device__ __forceinline__ T load_shared(const void* from) {
  return *static_cast<const T*>(from);
}

template <class T>
__device__ __forceinline__ void store_shared(void* to, const T& value, bool wanted = true) {
  if (wanted) *static_cast<T*>(to) = value;
}

// The T of block `rank` of the cluster, which must not exit before the read. Before sm_90 a cluster is one block.
template <class T>
__device__ __forceinline__ const T& shared_of([[maybe_unused]] int rank) {
#if __CUDA_ARCH__ >= 900
  if (__clusterSizeInBlocks() > 1) return *static_cast<const T*>(__cluster_map_shared_rank(&shared<T>(), rank));
#endif
  return shared<T>();
}

// __syncthreads for all the blocks of a cluster. The hardware schedules them together, so it cannot deadlock.
__device__ __forceinline__ void sync_cluster() {
#if __CUDA_ARCH__ >= 900
  if (__clusterSizeInBlocks() > 1) {
    __cluster_barrier_arrive();
    __cluster_barrier_wait();
    return;
  }
#endif
  __syncthreads();
}

// The value of lane `own ^ mask`. The whole warp must call it.
template <class T>
__device__ __forceinline__ T shuffle_xor(const T& value, int mask) {
  struct Words {
    uint32_t at[sizeof(T) / 4];
  };
  Words words = bit_cast<Words>(value);
#pragma unroll
  for (uint32_t& word : words.at) word = __shfl_xor_sync(0xffffffffu, word, mask);
  return bit_cast<T>(words);
}

// Bit l is lane l's vote. The whole warp must call it.
__device__ __forceinline__ uint32_t ballot(bool vote) { return __ballot_sync(0xffffffffu, vote); }

// blockIdx, read anew at each call. Otherwise the compiler keeps what it once derived from it through a whole loop,
// and spills that if the loop needs every register.
__device__ __forceinline__ uint3 block_index() {
  uint3 index;
  asm volatile("mov.u32 %0, %%ctaid.x; mov.u32 %1, %%ctaid.y; mov.u32 %2, %%ctaid.z;"
               : "=r"(index.x), "=r"(index.y), "=r"(index.z));
  return index;
}

// One instruction each, within 2 ulp and 1 ulp. Subnormals count as 0.
__device__ __forceinline__ float fast_exp2(float value) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
}

__device__ __forceinline__ float fast_reciprocal(float value) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
}

// Rounds two floats to the 16-bit type T in one instruction. PTX names the upper half first.
template <class T>
__device__ __forceinline__ uint32_t round_pair(float low, float high) {
  uint32_t pair;
  if constexpr (std::is_same_v<T, BFloat16>) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
}

__device__ __forceinline__ uint32_t shared_address(const void* at) { return uint32_t(__cvta_generic_to_shared(at)); }

// Starts to copy 16 bytes from global to shared memory, past the registers and L1. Unless `wanted`, it reads nothing
// and writes zeros. A whole warp calls it.
__device__ __forceinline__ void copy_async(void* to, const void* from, bool wanted = true) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(shared_address(to)), "l"(from),
               "r"(wanted ? 16 : 0)
               : "memory");
}

// Until this thread's copies have landed. Other threads see them after the next barrier.
__device__ __forceinline__ void wait_for_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// Reads four 8×8 parts from shared memory, and may transpose each. Lane l names row l % 8 of part l / 8.
template <bool Transpose>
__device__ __forceinline__ Operand load_matrices(const void* row) {
  Operand x;
  if constexpr (Transpose) {
    asm volatile("ldmatrix.sync.aligned.x4.trans.m8n8.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(x[0]), "=r"(x[1]), "=r"(x[2]), "=r"(x[3])
                 : "r"(shared_address(row))
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.x4.m8n8.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(x[0]), "=r"(x[1]), "=r"(x[2]), "=r"(x[3])
                 : "r"(shared_address(row))
                 : "memory");
  }
  return x;
}

// c += a · b on the tensor cores, for a 16×16 a and a 16×8 b of type T. The parts of a go down and then across. b0
// and b1 are the transposes of b's upper and lower part.
template <class T>
__device__ __forceinline__ void mma(Accumulator& c, const Operand& a, uint32_t b0, uint32_t b1) {
#define MMVTO_MMA(type)                                                               \
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
               ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
               : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                       \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (std::is_same_v<T, BFloat16>) {
    MMVTO_MMA("bf16");
  } else {
    MMVTO_MMA("f16");
  }
#undef MMVTO_MMA
}

}  // namespace mmvto::gpu
