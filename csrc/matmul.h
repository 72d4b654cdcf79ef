// The register-blocked matmul under the CPU's attention and convs.
//
// An operand is a matrix of 32-bit words, and a word holds `kDepth` consecutive terms of the sum: one float, or as many
// narrower numbers as one instruction multiplies and adds. The sums are fp32 or int32. `Terms` names the kind of word,
// and so the operands' type.
#pragma once

#include "simd.h"

namespace mmvto {
namespace {

struct Singles {
  using Element = float;
  using Sum = Register;
  static constexpr int kDepth = 1;

  static MMVTO_INLINE Register multiply_add(Register sum, float word, Register words) { return sum + word * words; }

  // Each word gets neighbouring lanes.
  static MMVTO_INLINE void store_along(float* words, const Floats& values) { store(words, values); }

  // Each word gets one lane of neighbouring rows.
  static MMVTO_INLINE Register across(const Register (&rows)[kDepth]) { return rows[0]; }
};

#ifdef __AVX512BF16__
struct Pairs {
  using Element = BFloat16;
  using Sum = Register;
  static constexpr int kDepth = 2;

  static MMVTO_INLINE Register multiply_add(Register sum, float word, Register words) {
    return _mm512_dpbf16_ps(sum, __m512bh(_mm512_set1_ps(word)), __m512bh(words));
  }

  static MMVTO_INLINE void store_along(float* words, const Floats& values) {
    _mm512_storeu_si512(words, __m512i(_mm512_cvtne2ps_pbh(values.part[1], values.part[0])));
  }

  static MMVTO_INLINE Register across(const Register (&rows)[kDepth]) {
    const Words order = Words{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15} * 0x10001 + (kRegisterLanes << 16);
    return Register(_mm512_permutexvar_epi16(__m512i(order), __m512i(_mm512_cvtne2ps_pbh(rows[1], rows[0]))));
  }
};
#endif

using Ints = int32_t __attribute__((vector_size(4 * kRegisterLanes)));

// 8-bit codes: from 0 to 255 in a, and from -127 to 127 in b. `across` and `store_lanes` take each as `code +
// kRounder`. VNNI multiplies four a word. AVX2's instruction for bytes saturates, so there a word holds two, in 16 bits
// each.
struct Codes {
  using Sum = Ints;
#if defined(__AVX2__) && !defined(__AVX512VNNI__)
  using Element = uint16_t;
#else
  using Element = uint8_t;
#endif
  static constexpr int kDepth = 4 / sizeof(Element), kBits = 32 / kDepth;
  static constexpr uint32_t kMask = (1u << kBits) - 1, kOnes = ~0u / kMask;

  static MMVTO_INLINE Ints multiply_add(Ints sum, float word, Register words) {
#if defined(__AVX512VNNI__)
    return Ints(_mm512_dpbusd_epi32(__m512i(sum), __m512i(_mm512_set1_ps(word)), __m512i(words)));
#elif defined(__AVX512BW__)
    return sum + Ints(_mm512_madd_epi16(__m512i(_mm512_set1_ps(word)), __m512i(words)));
#elif defined(__AVX2__)
    return sum + Ints(_mm256_madd_epi16(__m256i(_mm256_set1_ps(word)), __m256i(words)));
#else
    for (int shift = 0; shift < 32; shift += kBits) {
      sum += int32_t(bit_cast<uint32_t>(word) >> shift & kMask) * (Ints(Words(words) << (24 - shift)) >> 24);
    }
    return sum;
#endif
  }

  static MMVTO_INLINE void store_lanes(Element* to, Register codes) {
    using Bytes = uint8_t __attribute__((vector_size(kRegisterLanes)));
    const Halves halves = high_halves(Words(codes) << 16);
    const Bytes bytes = __builtin_convertvector(Words(codes), Bytes);
    kDepth == 4 ? memcpy(to, &bytes, sizeof bytes) : memcpy(to, &halves, sizeof halves);
  }

  static MMVTO_INLINE Register across(const Register (&rows)[kDepth]) {
    Words words{};
#pragma GCC unroll 4
    for (int i = 0; i < kDepth; ++i) words |= (Words(rows[i]) & kMask) << (i * kBits);
    return Register(words);
  }
};

template <class Terms>
MMVTO_INLINE void store_across(float* words, const Floats (&rows)[Terms::kDepth]) {
  store(words, by_register([&](int part) MMVTO_BODY {
          Register lanes[Terms::kDepth];
          for (int i = 0; i < Terms::kDepth; ++i) lanes[i] = rows[i].part[part];
          return Terms::across(lanes);
        }));
}

// Calls body(Terms{}) with the words that suit this dtype.
template <class Body>
MMVTO_INLINE auto with_terms([[maybe_unused]] DType dtype, Body body) {
#ifdef __AVX512BF16__
  if (dtype == DType::bfloat16) return body(Pairs{});
#endif
  return body(Singles{});
}

struct Matrix {
  float* data;
  int64_t row_stride, column_stride = 1;

  MMVTO_INLINE float* at(int64_t row, int64_t column = 0) const {
    return data + row * row_stride + column * column_stride;
  }
  MMVTO_INLINE Matrix from(int64_t row, int64_t column = 0) const {
    return {at(row, column), row_stride, column_stride};
  }
  MMVTO_INLINE Register* registers(int64_t row) const { return reinterpret_cast<Register*>(at(row)); }
  MMVTO_INLINE Matrix transposed() const { return {data, column_stride, row_stride}; }
};

constexpr int64_t kLineFloats = 16;

// Hands out matrices one after another, each on a cache line. Without memory it only counts.
struct Arena {
  float* memory;
  int64_t used = 0;

  Matrix take(int64_t rows, int64_t row_stride) {
    const Matrix taken{memory ? memory + used : nullptr, row_stride};
    used += round_up(rows * row_stride, kLineFloats);
    return taken;
  }
};

// A patch of c stays in registers: 24 of AVX-512's 32, or 12 of 16 elsewhere. Twelve hide the instruction's latency.
constexpr int kPatchRegisters = kRegisterLanes == 16 ? 4 : 2, kPatchLanes = kPatchRegisters * kRegisterLanes;
constexpr int most_patch_rows(int registers) { return registers == 1 ? 12 : 6 * kPatchRegisters / registers; }

enum class Result { replaces, adds };

// The sum runs over `count` runs of `words` columns of a, which lie `stride` apart, as a conv kernel's rows do in a
// feature map. The rows of b follow on.
struct Runs {
  int64_t words, count = 1, stride = 0;
};

// What a patch does beside each word of its sum. A conv fetches memory there.
struct Nothing {
  MMVTO_INLINE void operator()() {}
};

template <class Terms, int Rows, int Registers, class Meanwhile>
void multiply_patch(const Matrix& c, const Matrix& a, const Matrix& b, const Runs& runs, Result how, Meanwhile& state) {
  Meanwhile meanwhile = state;
  using Sum = typename Terms::Sum;
  Sum sums[Rows][Registers] = {};
  const float* right = b.data;
  for (int64_t run = 0; run < runs.count; ++run) {
    // Six rows share a pointer. With an offset for each of twelve, the loop would run out of integer registers.
    const float *upper = a.data + run * runs.stride, *lower = Rows > 6 ? upper + 6 * a.row_stride : upper;
    if constexpr (Rows > 6) asm("" : "+r"(lower));
    for (int64_t word = runs.words; word > 0; --word) {
      meanwhile();
#pragma GCC unroll 24
      for (int i = 0; i < Rows * Registers; ++i) {
        Sum& sum = sums[i / Registers][i % Registers];
        const Register words = reinterpret_cast<const Register*>(right)[i % Registers];
        sum = Terms::multiply_add(sum, (i / Registers < 6 ? upper : lower)[i / Registers % 6 * a.row_stride], words);
      }
      upper += a.column_stride, lower += a.column_stride, right += b.row_stride;
    }
  }
  state = meanwhile;
  const Matrix to = c;  // a store might alias the argument
#pragma GCC unroll 24
  for (int i = 0; i < Rows * Registers; ++i) {
    Register& result = to.registers(i / Registers)[i % Registers];
    const Sum sum = sums[i / Registers][i % Registers];
    result = Register(how == Result::adds ? Sum(result) + sum : sum);
  }
}

template <class Terms, int Registers, class Meanwhile, int... Row>
MMVTO_INLINE auto patch_of(int rows, std::integer_sequence<int, Row...>) {
  static constexpr decltype(&multiply_patch<Terms, 1, Registers, Meanwhile>) kPatches[] = {
      multiply_patch<Terms, Row + 1, Registers, Meanwhile>...};
  return kPatches[rows - 1];
}

// The rows are shared evenly among the patches, because a short patch waits for its own sums.
template <class Terms, int Registers = kPatchRegisters, class Meanwhile>
MMVTO_INLINE void multiply_strip(const Matrix& c, const Matrix& a, const Matrix& b, int rows, int registers,
                                 const Runs& runs, Result how, Meanwhile& meanwhile) {
  if constexpr (Registers > 1) {
    if (registers < Registers)
      return multiply_strip<Terms, Registers - 1>(c, a, b, rows, registers, runs, how, meanwhile);
  }
  constexpr int kMost = most_patch_rows(Registers);
  for (int row = 0, patches = int(ceil_div(rows, kMost)); patches > 0; --patches) {
    const int count = (rows - row + patches - 1) / patches;
    const auto patch = patch_of<Terms, Registers, Meanwhile>(count, std::make_integer_sequence<int, kMost>{});
    patch(c.from(row), a.from(row), b, runs, how, meanwhile);
    row += count;
  }
}

// How many patches `multiply` cuts so many rows of one panel into.
MMVTO_INLINE int64_t patches_in(int64_t rows, int64_t columns) {
  return ceil_div(rows, most_patch_rows(int(ceil_div(columns, kRegisterLanes))));
}

// c = a · b, or c += a · b. a's words are broadcast, so it may be transposed for free. The rows of b and c are aligned,
// and have room for `columns` rounded up to whole registers.
template <class Terms, class Meanwhile>
void multiply(Matrix c, Matrix a, Matrix b, int64_t rows, int64_t columns, Runs runs, Result how,
              Meanwhile&& meanwhile) {
  for (int64_t lane = 0; lane < columns; lane += kPatchLanes) {
    const int registers = int(ceil_div(lesser(columns - lane, kPatchLanes), kRegisterLanes));
    multiply_strip<Terms>(c.from(0, lane), a, b.from(0, lane), int(rows), registers, runs, how, meanwhile);
  }
}

}  // namespace
}  // namespace mmvto
