// A vector of floats for the instruction set that this file is compiled for.
//
// It spans several registers. A sigmoid is a chain of some 80 cycles of dependent instructions, more than a core
// overlaps by itself, so independent chains are interleaved here. Arithmetic is the compiler's vector extension: the
// baseline becomes SSE2 on x86-64 and NEON on Arm.
#pragma once

#include <type_traits>
#include <utility>

#include "arithmetic.h"

#ifdef __AVX2__
#include <immintrin.h>
#endif

namespace mmvto {
namespace {  // each instruction set keeps its own copy

#if defined(__AVX512F__)
#ifndef MMVTO_AVX512_REGISTERS  // a kernel with few live values may ask for more
#define MMVTO_AVX512_REGISTERS 2
#endif
constexpr int kRegisterLanes = 16, kRegisters = MMVTO_AVX512_REGISTERS;
#elif defined(__AVX2__)
constexpr int kRegisterLanes = 8, kRegisters = 4;
#else
constexpr int kRegisterLanes = 4, kRegisters = 4;
#endif
constexpr int kLanes = kRegisterLanes * kRegisters;

// One register, and the operations on it that the vector extension lacks or compiles badly.

using Register = float __attribute__((vector_size(4 * kRegisterLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kRegisterLanes)));
using Halves = uint16_t __attribute__((vector_size(2 * kRegisterLanes)));

#if defined(__AVX512F__)
MMVTO_INLINE Words as_high_halves(Halves v) { return Words(_mm512_cvtepu16_epi32(__m256i(v))) << 16; }
MMVTO_INLINE Halves high_halves(Words v) { return Halves(_mm512_cvtepi32_epi16(__m512i(v >> 16))); }
MMVTO_INLINE Register decode(Halves v, Float16) { return _mm512_cvtph_ps(__m256i(v)); }
MMVTO_INLINE Halves encode(Register v, Float16) { return Halves(_mm512_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT)); }
MMVTO_INLINE Register clamp(Register v, float limit) {
  return _mm512_max_ps(_mm512_min_ps(v, _mm512_set1_ps(limit)), _mm512_set1_ps(-limit));
}
#elif defined(__AVX2__)
MMVTO_INLINE Words as_high_halves(Halves v) {
  // The broadcast is part of the load, which leaves one shuffle. A control byte of 0x80 gives 0.
  const Words control = Words{0, 1, 2, 3, 4, 5, 6, 7} * 0x02020000 + 0x01008080;
  return Words(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(__m128i(v)), __m256i(control)));
}
MMVTO_INLINE Halves high_halves(Words v) {
  const __m256i low = __m256i(v >> 16);
  return Halves(_mm_packus_epi32(_mm256_castsi256_si128(low), _mm256_extracti128_si256(low, 1)));
}
MMVTO_INLINE Register decode(Halves v, Float16) { return _mm256_cvtph_ps(__m128i(v)); }
MMVTO_INLINE Halves encode(Register v, Float16) { return Halves(_mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT)); }
MMVTO_INLINE Register clamp(Register v, float limit) {
  return _mm256_max_ps(_mm256_min_ps(v, _mm256_set1_ps(limit)), _mm256_set1_ps(-limit));
}
#else
MMVTO_INLINE Words as_high_halves(Halves v) { return __builtin_convertvector(v, Words) << 16; }
MMVTO_INLINE Halves high_halves(Words v) { return __builtin_convertvector(v >> 16, Halves); }
MMVTO_INLINE Register decode(Halves v, Float16) {
  Register result{};
  for (int i = 0; i < kRegisterLanes; ++i) result[i] = to_float(Float16{v[i]});
  return result;
}
MMVTO_INLINE Halves encode(Register v, Float16) {
  Halves result{};
  for (int i = 0; i < kRegisterLanes; ++i) result[i] = from_float<Float16>(v[i]).bits;
  return result;
}
MMVTO_INLINE Register clamp(Register v, float limit) {
  v = v < limit ? v : limit;
  return v > -limit ? v : -limit;
}
#endif

MMVTO_INLINE Register decode(Register v, float) { return v; }
MMVTO_INLINE Register encode(Register v, float) { return v; }
MMVTO_INLINE Register decode(Halves v, BFloat16) { return Register(as_high_halves(v)); }
MMVTO_INLINE Halves encode(Register v, BFloat16) {
  const Words bits = Words(v), is_nan = Words(v != v);
  return high_halves((bits + 0x7fff + (bits >> 16 & 1)) | is_nan);
}

// Alternates the lanes of a and b, from lane `First` on.
template <int First, size_t... Lane>
MMVTO_INLINE Register zip(Register a, Register b, std::index_sequence<Lane...>) {
  return Register{(Lane % 2 ? b : a)[First + Lane / 2]...};
}

// Each round moves one bit of the row's number into the lane's, and one of the lane's into the row's.
MMVTO_INLINE void transpose(Register (&rows)[kRegisterLanes]) {
  constexpr int kHalf = kRegisterLanes / 2;
  constexpr auto lanes = std::make_index_sequence<kRegisterLanes>{};
#pragma GCC unroll 4
  for (int bit = 1; bit < kRegisterLanes; bit *= 2) {
    Register before[kRegisterLanes];
#pragma GCC unroll 16
    for (int i = 0; i < kRegisterLanes; ++i) before[i] = rows[i];
#pragma GCC unroll 8
    for (int i = 0; i < kHalf; ++i) {
      rows[2 * i] = zip<0>(before[i], before[i + kHalf], lanes);
      rows[2 * i + 1] = zip<kHalf>(before[i], before[i + kHalf], lanes);
    }
  }
}

// Moves the first `bytes` of a buffer of `Size`. Reading fills the rest with 0.
#ifdef __AVX512BW__
MMVTO_INLINE __mmask64 first_bytes(int bytes) { return bytes >= 64 ? ~0ull : bytes > 0 ? (1ull << bytes) - 1 : 0; }

template <int Size>
MMVTO_INLINE void read_part(void* buffer, const void* from, int bytes) {
  for (int at = 0; at < Size; at += 64) {
    const __m512i part = _mm512_maskz_loadu_epi8(first_bytes(bytes - at), static_cast<const char*>(from) + at);
    _mm512_storeu_si512(static_cast<char*>(buffer) + at, part);
  }
}

template <int Size>
MMVTO_INLINE void write_part(void* to, const void* buffer, int bytes) {
  for (int at = 0; at < Size; at += 64) {
    const __m512i part = _mm512_loadu_si512(static_cast<const char*>(buffer) + at);
    _mm512_mask_storeu_epi8(static_cast<char*>(to) + at, first_bytes(bytes - at), part);
  }
}
#else
template <int Size>
MMVTO_INLINE void read_part(void* buffer, const void* from, int bytes) {
  memcpy(memset(buffer, 0, Size), from, bytes);
}

template <int Size>
MMVTO_INLINE void write_part(void* to, const void* buffer, int bytes) {
  memcpy(to, buffer, bytes);
}
#endif

// Reads the first `count` lanes of one register; the others are 0.
template <class T>
MMVTO_INLINE Register load_lanes(const T* from, int count) {
  decltype(encode(Register{}, T{})) raw{};
#ifdef __AVX512BW__
  const __mmask16 mask = (1u << count) - 1;
  if constexpr (sizeof(T) == 4) raw = _mm512_maskz_loadu_ps(mask, from);
  if constexpr (sizeof(T) == 2) raw = Halves(_mm256_maskz_loadu_epi16(mask, from));
#else
  count == kRegisterLanes ? memcpy(&raw, from, sizeof raw) : memcpy(&raw, from, count * sizeof(T));
#endif
  return decode(raw, T{});
}

// Writes the first `count` lanes of one register, and returns the values as they were rounded.
template <class T>
MMVTO_INLINE Register store_lanes(T* to, Register values, int count) {
  auto raw = encode(values, T{});
#ifdef __AVX512BF16__
  // One instruction in place of six. It flushes subnormals to 0, as the bf16 dot product does.
  if constexpr (std::is_same_v<T, BFloat16>) raw = Halves(_mm512_cvtneps_pbh(values));
#endif
#ifdef __AVX512BW__
  const __mmask16 mask = (1u << count) - 1;
  if constexpr (sizeof(T) == 4) _mm512_mask_storeu_ps(to, mask, raw);
  if constexpr (sizeof(T) == 2) _mm256_mask_storeu_epi16(to, mask, __m256i(raw));
#else
  count == kRegisterLanes ? memcpy(to, &raw, sizeof raw) : memcpy(to, &raw, count * sizeof(T));
#endif
  return decode(raw, T{});
}

// The whole vector.

#define MMVTO_BODY __attribute__((always_inline))

struct Floats {
  Register part[kRegisters];

  MMVTO_INLINE Floats(float value = 0) {
    for (Register& one : part) one = value - Register{};  // a broadcast that keeps the sign of a zero
  }
};

// The vector whose registers are `make(0)`, `make(1)` and so on.
template <class Make>
MMVTO_INLINE Floats by_register(Make make) {
  Floats result;
#pragma GCC unroll 4
  for (int i = 0; i < kRegisters; ++i) result.part[i] = make(i);
  return result;
}

#define MMVTO_OPERATOR(op)                                                        \
  MMVTO_INLINE Floats operator op(const Floats& a, const Floats& b) {             \
    return by_register([&](int i) MMVTO_BODY { return a.part[i] op b.part[i]; }); \
  }
MMVTO_OPERATOR(+)
MMVTO_OPERATOR(-)
MMVTO_OPERATOR(*)
MMVTO_OPERATOR(/)
#undef MMVTO_OPERATOR

// Reads `count` elements; the other lanes are 0. The branch folds away where count is a constant.
template <class T>
MMVTO_INLINE Floats load(const T* from, int count = kLanes) {
  T padded[kLanes];
  if (count < kLanes) {
    read_part<sizeof padded>(padded, from, count * sizeof(T));
    from = padded;
  }
  return by_register([&](int i) MMVTO_BODY {
    decltype(encode(Register{}, T{})) raw;
    memcpy(&raw, from + i * kRegisterLanes, sizeof raw);
    return decode(raw, T{});
  });
}

// Writes `count` elements, and returns the values as they were rounded.
template <class T>
MMVTO_INLINE Floats store(T* to, const Floats& values, int count = kLanes) {
  T padded[kLanes];
  const Floats rounded = by_register([&](int i) MMVTO_BODY {
    const auto raw = encode(values.part[i], T{});
    memcpy((count < kLanes ? padded : to) + i * kRegisterLanes, &raw, sizeof raw);
    return decode(raw, T{});
  });
  if (count < kLanes) write_part<sizeof padded>(to, padded, count * sizeof(T));
  return rounded;
}

// Calls body(column, count) for each vector of a row; only the last can have count < kLanes.
template <class Body>
MMVTO_INLINE void for_each_vector(int64_t width, Body body) {
  int64_t column = 0;
  for (; column + kLanes <= width; column += kLanes) body(column, kLanes);
  if (column < width) body(column, int(width - column));
}

MMVTO_INLINE Floats first_lanes(const Floats& values, int count) {
  if (count == kLanes) return values;
  float lanes[kLanes];
  store(lanes, values);
  return load(lanes, count);
}

MMVTO_INLINE Floats greater(const Floats& a, const Floats& b) {
  return by_register([&](int i) MMVTO_BODY { return a.part[i] > b.part[i] ? a.part[i] : b.part[i]; });
}

MMVTO_INLINE float total(const Floats& values) {
  Register sums{};
  for (const Register& one : values.part) sums += one;
  constexpr auto lanes = std::make_index_sequence<kRegisterLanes>{};
#pragma GCC unroll 4
  for (int bit = 1; bit < kRegisterLanes; bit *= 2) {
    sums = zip<0>(sums, sums, lanes) + zip<kRegisterLanes / 2>(sums, sums, lanes);
  }
  return sums[0];
}

// Minimax fits of 2^f on [-0.5, 0.5], with relative errors of 1e-7 and, for results that are rounded to 4e-3, of 1e-4.
template <class T>
MMVTO_INLINE Floats exp2_near_zero(const Floats& f, T) {
  return ((((0.00132647352f * f + 0.00967151753f) * f + 0.0555073377f) * f + 0.24022242f) * f + 0.693146978f) * f +
         1.0f;
}
MMVTO_INLINE Floats exp2_near_zero(const Floats& f, BFloat16) {
  return ((0.0550087441f * f + 0.242211129f) * f + 0.693282966f) * f + 1.0f;
}

constexpr float kMostExponent = 100;   // keeps 2^t and its reciprocal normal numbers
constexpr float kRounder = 0x1.8p23f;  // adding it leaves the nearest integer in the low bits

// 2^t for a softmax weight: 1 where rounding has left t over 0, and 0 for a tiny one. NaN stays NaN.
template <class T>
MMVTO_INLINE Floats exp2_up_to_one(const Floats& exponent) {
  const Floats t = by_register([&](int i) MMVTO_BODY { return 0 < exponent.part[i] ? 0 : exponent.part[i]; });
  const Floats shifted = t + (kRounder + 127), fraction = exp2_near_zero(t - (shifted - (kRounder + 127)), T{});
  return by_register([&](int i) MMVTO_BODY {
    return t.part[i] < -kMostExponent ? 0 : fraction.part[i] * Register(Words(shifted.part[i]) << 23);
  });
}

// 1 / (1 + 2^t) with t = -z * log2(e) = n + f: a polynomial gives 2^f, and n goes into the exponent's bits.
template <class T>
MMVTO_INLINE Floats sigmoid(const Floats& z) {
#ifdef __AVX512DQ__
  if constexpr (std::is_same_v<T, BFloat16>) {  // a 14-bit reciprocal is enough, and nothing needs clamping
    const Floats t = z * -kLog2E,
                 f = by_register([&](int i) MMVTO_BODY { return Register(_mm512_reduce_ps(t.part[i], 0)); });
    const Floats fraction = exp2_near_zero(f, T{}), n = t - f;
    const Floats power =
        by_register([&](int i) MMVTO_BODY { return Register(_mm512_scalef_ps(fraction.part[i], n.part[i])); });
    return by_register([&](int i) MMVTO_BODY { return Register(_mm512_rcp14_ps(1.0f + power.part[i])); });
  }
#endif
  const Floats t = by_register([&](int i) MMVTO_BODY { return clamp(z.part[i] * -kLog2E, kMostExponent); });
  const Floats shifted = t + kRounder, f = t - (shifted - kRounder);
  const Floats fraction = exp2_near_zero(f, T{});
  const Floats power =
      by_register([&](int i) MMVTO_BODY { return Register(Words(fraction.part[i]) + (Words(shifted.part[i]) << 23)); });
  return 1.0f / (1.0f + power);
}

}  // namespace
}  // namespace mmvto
