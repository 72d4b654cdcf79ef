// What an int8 conv does round its matmuls: operands are rounded as they are packed, so their codes exist only in the
// cache, and the integer sums are scaled back before the epilogues. Both channel counts are whole registers.
//
// The instructions want one operand unsigned, so a map's codes are `zero` where its value is 0. Then
//
//   Σ (code − zero) · other = Σ code · other − zero · Σ other
#pragma once

#include "conv/cpu_weights.h"
#include "quantize/cpu.h"

namespace mmvto::conv {
namespace {

constexpr float kMostCode = 127, kUnsignedZero = 128;

MMVTO_INLINE Register load_register(const float* from) { return load_lanes(from, kRegisterLanes); }

MMVTO_INLINE Register peaks_at(const float* peaks, const Map& map, const Place& at) {
  return load_register(peaks + at.sample * map.channels + at.channel);
}

// The grids of a row's pixels: all are their sample's, unless each pixel has its own.
struct Grids {
  const float* first;
  int64_t stride, count;

  MMVTO_INLINE Grids(const Convolution& p, const Place& at)
      : stride(p.rounding.grid_count > p.in.samples), count(p.rounding.grid_count) {
    first = p.rounding.grids + (stride ? (at.sample * p.in.height + at.row) * p.in.width + at.column : at.sample);
  }
  MMVTO_INLINE float operator()(quantize::GridRow row, int64_t pixel) const {
    return first[row * count + pixel * stride];
  }
};

// Takes the place of `Pixels` for `read_row`.
struct RoundedPixels {
  Pixels<Codes::Element> to;
  Grids grids;
  Register peaks;

  MMVTO_INLINE RoundedPixels(const Pixels<Codes::Element>& pixels, const Convolution& p, const Place& at)
      : to(pixels), grids(p, at), peaks(load_register(p.rounding.input_peaks + at.channel)) {}

  MMVTO_INLINE void store(int64_t pixel, int count, const Floats& values) const {
#pragma GCC unroll 4
    for (int i = 0; i < count; ++i) {
      const Register zero = grids(quantize::kZero, pixel + i) - Register{}, least = -zero, most = 255 - zero;
      Register place = values.part[i] * (peaks * grids(quantize::kPerStep, pixel + i));
      place = place > least ? place : least;
      Codes::store_lanes(to.data + (pixel + i) * to.stride, (place < most ? place : most) + (kRounder + zero));
    }
  }
};

MMVTO_INLINE void round_piece(WeightPiece& piece, const Convolution& p, int64_t output, int64_t input) {
  const Register per_output = 1 / load_register(p.rounding.output_peaks + output);
  const Register per_input = 1 / load_register(p.rounding.input_peaks + input);
  for (int i = 0; i < kRegisterLanes; ++i) {
    const Register factors = per_output * per_input[i] * kMostCode;
    for (int64_t tap = 0; tap < p.weight.taps; ++tap) {
      piece.at(i, tap) = clamp(piece.at(i, tap) * factors, kMostCode) + kRounder;
    }
  }
}

// The sum down each column of the signed operand, as the matmul of one more row whose codes are all 1.
inline void sum_columns(const Matrix& sums, const Matrix& operand, int64_t words, int64_t columns, Result how) {
  float ones = bit_cast<float>(Codes::kOnes);
  const char* const line = reinterpret_cast<char*>(&ones);
  multiply<Codes>(sums, {&ones, 0, 0}, operand, 1, columns, {words}, how, Fetcher{&line, 0, 0});
}

// Unsigned, since either term may have wrapped round where their difference has not.
MMVTO_INLINE Register without_zero(Register sums, float zero, Register column_sums) {
  return __builtin_convertvector(Ints(Words(sums) - uint32_t(zero > 0 ? zero : 0) * Words(column_sums)), Register);
}

// Turns a row of a conv's integer sums into floats, in place.
inline void scale_sums(const Convolution& p, const Pixels<float> sums, const Place at, const Matrix weight_sums) {
  const Grids grids(p, at);
  const Register scales = load_register(p.rounding.output_peaks + at.channel) / kMostCode;
  const Register column_sums = *weight_sums.registers(0);
  for (int64_t pixel = 0; pixel < at.pixels; ++pixel) {
    Register& sum = *reinterpret_cast<Register*>(sums.data + pixel * sums.stride);
    sum = without_zero(sum, grids(quantize::kZero, pixel), column_sums) * grids(quantize::kStep, pixel) * scales;
  }
}

// Moves a weight gradient's integer sums into its float ones, for one row of the kernel and the inputs `at`.
inline void scale_sums(const WeightGradient& p, const Matrix sums, const Matrix integers, const Matrix grad_sums,
                       const Place at, Range outputs, Result how) {
  const Register input_steps = peaks_at(p.rounding.input_peaks, p.in, at) / kMostCode;
  const float* const output_peaks = p.rounding.output_peaks + at.sample * p.grad_out.channels + outputs.first;
  const int64_t rows = p.window.size * kRegisterLanes;
  for (int64_t i = 0; i < outputs.count / kRegisterLanes; ++i) {
    const Register steps = load_register(output_peaks + i * kRegisterLanes) / kMostCode;
    const Register column_sums = grad_sums.registers(0)[i];
    for (int64_t row = 0; row < rows; ++row) {
      const Register term =
          without_zero(integers.registers(row)[i], kUnsignedZero, column_sums) * input_steps[row % kRegisterLanes];
      sums.registers(row)[i] = term * steps + (how == Result::adds ? sums.registers(row)[i] : Register{});
    }
  }
}

}  // namespace
}  // namespace mmvto::conv
