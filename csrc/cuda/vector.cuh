// What one thread moves in one instruction: 16 bytes, or one element where the address or the shape forbids that.
#pragma once

#include "arithmetic.h"
#include "cuda/intrinsics.cuh"

namespace mmvto::gpu {

__device__ __forceinline__ float fast_sigmoid(float z) { return fast_reciprocal(1.0f + fast_exp2(z * -kLog2E)); }

// `Width` elements as they lie in memory. They stay packed until they are used, so a load in flight costs 4 registers.
template <class T, int Width>
struct Vector {
  static_assert(Width == 1 || Width * sizeof(T) == sizeof(uint4));
  static constexpr int kWidth = Width;
  using Bits = std::conditional_t<(Width > 1), uint4, std::conditional_t<sizeof(T) == 4, unsigned, unsigned short>>;

  Bits bits;

  static __device__ __forceinline__ Vector load(const void* map, int64_t at) { return {__ldg(address(map, at))}; }

  // For data that will not be read again: the caches evict it first, and keep what will be.
  static __device__ __forceinline__ Vector load_last(const void* map, int64_t at) { return {__ldcs(address(map, at))}; }

  static __device__ __forceinline__ void store(void* map, int64_t at, const Array<float, Width>& values) {
    *reinterpret_cast<Bits*>(static_cast<T*>(map) + at) = rounded(values);
  }

  __device__ __forceinline__ float operator[](int index) const {
    if constexpr (kPairs) {
      return to_float(T{uint16_t(bit_cast<Array<uint32_t, 4>>(bits)[index / 2] >> index % 2 * 16)});
    } else {
      return to_float(bit_cast<Array<T, Width>>(bits)[index]);
    }
  }

 private:
  static constexpr bool kPairs = Width > 1 && sizeof(T) == 2;

  static __device__ __forceinline__ const Bits* address(const void* map, int64_t at) {
    return reinterpret_cast<const Bits*>(static_cast<const T*>(map) + at);
  }

  static __device__ __forceinline__ Bits rounded(const Array<float, Width>& v) {
    if constexpr (kPairs) {
      return {round_pair<T>(v[0], v[1]), round_pair<T>(v[2], v[3]), round_pair<T>(v[4], v[5]),
              round_pair<T>(v[6], v[7])};
    } else if constexpr (Width > 1) {
      return bit_cast<Bits>(v);
    } else {
      return bit_cast<Bits>(from_float<T>(v[0]));
    }
  }
};

}  // namespace mmvto::gpu
