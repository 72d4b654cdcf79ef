// The element types that cross from Python, and scalar conversions that work on the host and on the device.
#pragma once

#include <cstdint>
#include <cstring>

// Always inlined, so that no copy compiled for a newer instruction set can be linked into baseline code.
#ifdef __CUDACC__
#define MMVTO_INLINE __host__ __device__ __forceinline__
#else
#define MMVTO_INLINE inline __attribute__((always_inline))
#endif

namespace mmvto {

// Numbered as DTYPE_CODES in mmvto_fast/ops/tensors.py. Only the operands of a CPU's conv can be int8.
enum class DType : int { float32, bfloat16, float16, int8 };

struct BFloat16 {
  uint16_t bits;
};

struct Float16 {
  uint16_t bits;
};

template <class To, class From>
MMVTO_INLINE To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

MMVTO_INLINE float to_float(float value) { return value; }
MMVTO_INLINE float to_float(BFloat16 value) { return bit_cast<float>(uint32_t{value.bits} << 16); }

MMVTO_INLINE float to_float(Float16 value) {
#ifdef __CUDA_ARCH__
  float result;
  asm("cvt.f32.f16 %0, %1;" : "=f"(result) : "h"(value.bits));
  return result;
#else
  // Moved into a float's fields and rescaled, which also serves subnormals. Compilers before GCC 13 may lack _Float16.
  const uint32_t sign = uint32_t{value.bits} >> 15 << 31, fields = (value.bits & 0x7fffu) << 13;
  if (fields >= 0x7c00u << 13) return bit_cast<float>(sign | 0x7f800000u | fields);
  return bit_cast<float>(sign | fields) * 0x1p112f;
#endif
}

// Rounds to nearest, ties to even.
template <class T>
MMVTO_INLINE T from_float(float value);

template <>
MMVTO_INLINE float from_float<float>(float value) {
  return value;
}

template <>
MMVTO_INLINE BFloat16 from_float<BFloat16>(float value) {
#ifdef __CUDA_ARCH__
  BFloat16 result;
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(result.bits) : "f"(value));
  return result;
#else
  const uint32_t bits = bit_cast<uint32_t>(value);
  return {static_cast<uint16_t>(value == value ? (bits + 0x7fff + (bits >> 16 & 1)) >> 16 : 0x7fc0)};
#endif
}

template <>
MMVTO_INLINE Float16 from_float<Float16>(float value) {
#ifdef __CUDA_ARCH__
  Float16 result;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(result.bits) : "f"(value));
  return result;
#else
  const uint32_t bits = bit_cast<uint32_t>(value), magnitude = bits & 0x7fffffffu;
  const float size = bit_cast<float>(magnitude);
  uint32_t result = (magnitude - (112u << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
  if (size < 0x1p-14f) result = bit_cast<uint32_t>(size + 0.5f) & 0x7ff;  // the addition rounds to a subnormal's place
  if (!(size < 65520.0f)) result = size == size ? 0x7c00 : 0x7e00;
  return {static_cast<uint16_t>(bits >> 31 << 15 | result)};
#endif
}

// Calls `function(T{})` with the C++ type T of `dtype`.
#ifdef __CUDACC__
#pragma nv_exec_check_disable  // a launcher passes a function that only the host can call
#endif
template <class Function>
MMVTO_INLINE auto with_type(DType dtype, Function function) {
  if (dtype == DType::bfloat16) return function(BFloat16{});
  if (dtype == DType::float16) return function(Float16{});
  return function(float{});
}

}  // namespace mmvto
