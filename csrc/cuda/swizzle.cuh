// Tiles in shared memory as Hopper's TMA writes them and its `wgmma` reads them.
#pragma once

#include "cuda/intrinsics.cuh"

namespace mmvto::gpu {

constexpr int kWarpgroupWarps = 4, kWarpgroupThreads = kWarpgroupWarps * kWarpLanes;
// Tiles in shared memory have rows of 64 16-bit elements. A row's eight vectors are permuted by bits 7 to 9 of their
// address (the 128-byte swizzle), by the TMA and by `wgmma` alike. So a matrix may start at any row of a tile.
constexpr int kRowElements = 64, kRowBytes = 128, kSwizzleBytes = 1024;

template <int Rows>
struct alignas(kSwizzleBytes) SwizzledTile {
  static constexpr int kBytes = Rows * kRowBytes;
  uint4 vectors[Rows][8];

  __device__ __forceinline__ uint4& vector(int row, int index) { return vectors[row][index ^ (row & 7)]; }
};

// The launch must make room for sizeof(T) + kSwizzleBytes.
template <class T>
__device__ __forceinline__ T& swizzled_shared() {
  char* start = &dynamic_shared<char>();
  return *reinterpret_cast<T*>(start + (-shared_address(start) & (kSwizzleBytes - 1)));
}

// A `wgmma` operand in a swizzled tile. Its rows come in groups of 8 that are `group_bytes` apart. If the summed axis
// runs down the rows, and the other is over 64 long, that one continues `strip_bytes` further on.
struct SharedMatrix {
  uint64_t descriptor;

  static __device__ __forceinline__ SharedMatrix at(const void* start, int group_bytes, int strip_bytes = 16) {
    constexpr uint64_t kSwizzled = uint64_t{1} << 62;
    return {kSwizzled | uint64_t(group_bytes / 16) << 32 | uint64_t(strip_bytes / 16) << 16 |
            shared_address(start) % (1 << 18) / 16};
  }

  __device__ __forceinline__ SharedMatrix operator+(int bytes) const { return {descriptor + bytes / 16}; }
};

}  // namespace mmvto::gpu
