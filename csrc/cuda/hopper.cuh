// Hopper's own instructions, for code built as sm_90a: the tensor memory accelerator (TMA), which copies boxes of a
// tensor in the background; the barriers that it signals; and `wgmma`, a matmul by a warpgroup straight from shared
// memory. tests/cuda/emulator has a twin of this file.
#pragma once

#include <cuda.h>

#include "cuda/launch.cuh"
#include "cuda/swizzle.cuh"

namespace mmvto::gpu {

// The value of the first of each `width` lanes. The whole warp must call it.
template <class T>
__device__ __forceinline__ T first_lanes(T value, int width) {
  return __shfl_sync(0xffffffffu, value, 0, width);
}

// Between plain writes to shared memory and the TMA's or `wgmma`'s use of it.
__device__ __forceinline__ void fence_for_async_reads() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// A phase ends when its arrivals and its expected bytes are all in. A waiter may be at most one phase behind.
struct Barrier {
  uint64_t state;

  __device__ __forceinline__ void start(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals) : "memory");
  }

  __device__ __forceinline__ void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
  }

  __device__ __forceinline__ void arrive_for_warp() {
    __syncwarp();
    if (threadIdx.x % kWarpLanes == 0) arrive();
  }

  __device__ __forceinline__ void arrive_expecting(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)), "r"(bytes)
                 : "memory");
  }

  // Phases count from 0. Phase -1 has always ended, which lets a producer fill its buffers the first time.
  __device__ __forceinline__ void wait(int phase) {
    asm volatile(
        "{ .reg .pred ended; again: mbarrier.try_wait.parity.shared::cta.b64 ended, [%0], %1; @!ended bra again; }" ::
            "r"(shared_address(this)),
        "r"(phase & 1)
        : "memory");
  }
};

// Numbered barriers among some of the block's threads. Number 0 is __syncthreads.
__device__ __forceinline__ void sync_named(int number, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(number), "r"(threads) : "memory");
}

__device__ __forceinline__ void arrive_named(int number, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(number), "r"(threads) : "memory");
}

// A warpgroup hands registers back, or takes those that another has handed back.
template <int Registers>
__device__ __forceinline__ void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Registers));
}

template <int Registers>
__device__ __forceinline__ void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Registers));
}

// Describes boxes of a contiguous 16-bit tensor to the TMA. Axes are listed innermost first. What lies outside the
// tensor loads as 0 and is not stored. The tensors' device must be current.
inline CUtensorMap describe_boxes(const void* data, const Array<int64_t, 4>& sizes, const Array<uint32_t, 4>& box) {
  static const auto encode = [] {
    void* function = nullptr;
#if CUDART_VERSION >= 12050
    check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault),
          "finding TMA");
#else
    check(cudaGetDriverEntryPoint("cuTensorMapEncodeTiled", &function, cudaEnableDefault), "finding TMA");
#endif
    return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
  }();
  cuuint64_t extents[4], strides[4], stride = 2;
  for (int axis = 0; axis < 4; ++axis) strides[axis] = stride *= extents[axis] = sizes.at[axis];
  const cuuint32_t steps[] = {1, 1, 1, 1};
  CUtensorMap map;
  const CUresult status = encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 4, const_cast<void*>(data), extents, strides,
                                 box.at, steps, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                                 CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) throw std::runtime_error("CUDA refused a tensor map: error " + std::to_string(status));
  return map;
}

// One thread starts the copy of the box whose corner is `at`. Its bytes count towards `landed`.
__device__ __forceinline__ void load_box(void* tile, const CUtensorMap& map, int4 at, Barrier& landed) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3, %4, %5}], "
      "[%6];" ::"r"(shared_address(tile)),
      "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w), "r"(shared_address(&landed))
      : "memory");
}

__device__ __forceinline__ void store_box(const void* tile, const CUtensorMap& map, int4 at) {
  asm volatile(
      "cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%1, {%2, %3, %4, %5}], [%0];"
      "cp.async.bulk.commit_group;" ::"r"(shared_address(tile)),
      "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w)
      : "memory");
}

// Until this thread's `store_box` calls have read their tiles.
__device__ __forceinline__ void wait_for_stored_tiles() {
  asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
}

// The inverse of a transposing `load_matrices`.
__device__ __forceinline__ void store_matrices_transposed(void* row, const Operand& parts) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(shared_address(row)),
               "r"(parts[0]), "r"(parts[1]), "r"(parts[2]), "r"(parts[3])
               : "memory");
}

#define MMVTO_96_SUMS                                                                                              \
  "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, %19, %20, %21, %22, %23, " \
  "%24, %25, %26, %27, %28, %29, %30, %31, %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, " \
  "%46, %47, %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63, %64, %65, %66, %67, " \
  "%68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79, %80, %81, %82, %83, %84, %85, %86, %87, %88, %89, " \
  "%90, %91, %92, %93, %94, %95"
#define MMVTO_128_SUMS                                                                                             \
  MMVTO_96_SUMS                                                                                                    \
  ", "                                                                                                             \
  "%96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111, %112, %113, %114, " \
  "%115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"
#define MMVTO_4(i) "+f"(at[i][0]), "+f"(at[i][1]), "+f"(at[i][2]), "+f"(at[i][3])
#define MMVTO_16(i) MMVTO_4(i), MMVTO_4(i + 1), MMVTO_4(i + 2), MMVTO_4(i + 3)
#define MMVTO_96 MMVTO_16(0), MMVTO_16(4), MMVTO_16(8), MMVTO_16(12), MMVTO_16(16), MMVTO_16(20)
#define MMVTO_OPERANDS "l"(a.descriptor), "l"(b.descriptor), "n"(int(DownA)), "n"(int(DownB))
#define MMVTO_WGMMA(type)                                                                         \
  if constexpr (Columns == 192) {                                                                 \
    asm volatile("wgmma.mma_async.sync.aligned.m64n192k16.f32." type "." type " {" MMVTO_96_SUMS  \
                 "}, %96, %97, 1, 1, 1, %98, %99;"                                                \
                 : MMVTO_96                                                                       \
                 : MMVTO_OPERANDS);                                                               \
  } else {                                                                                        \
    asm volatile("wgmma.mma_async.sync.aligned.m64n256k16.f32." type "." type " {" MMVTO_128_SUMS \
                 "}, %128, %129, 1, 1, 1, %130, %131;"                                            \
                 : MMVTO_96, MMVTO_16(24), MMVTO_16(28)                                           \
                 : MMVTO_OPERANDS);                                                               \
  }

// A warpgroup's 64 × Columns fp32 sums. Warp w has rows 16·w to 16·w + 15, as one `Accumulator` for every 8 columns.
template <int Columns>
struct WarpgroupSums {
  static_assert(Columns == 192 || Columns == 256);
  Accumulator at[Columns / 8];

  // Before the first `add` of each group.
  __device__ __forceinline__ void open_group() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

  // Starts sums += a · b, over 16 terms. `Down` says that an operand's terms run down its tile's rows, not along them.
  template <class T, bool DownA, bool DownB>
  __device__ __forceinline__ void add(SharedMatrix a, SharedMatrix b) {
    if constexpr (std::is_same_v<T, BFloat16>) {
      MMVTO_WGMMA("bf16")
    } else {
      MMVTO_WGMMA("f16")
    }
  }

  __device__ __forceinline__ void close_group() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

  __device__ __forceinline__ void wait_for_all_but_last_group() {
    asm volatile("wgmma.wait_group.sync.aligned 1;" ::: "memory");
  }

  __device__ __forceinline__ void wait() {
    asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
    pin();
  }

  // Keeps the compiler from moving a use of the sums across this point.
  __device__ __forceinline__ void pin() {
#pragma unroll
    for (int i = 0; i < Columns / 8; ++i) asm volatile("" : MMVTO_4(i)::"memory");
  }
};

#undef MMVTO_WGMMA
#undef MMVTO_OPERANDS
#undef MMVTO_96
#undef MMVTO_16
#undef MMVTO_4
#undef MMVTO_128_SUMS
#undef MMVTO_96_SUMS

}  // namespace mmvto::gpu
