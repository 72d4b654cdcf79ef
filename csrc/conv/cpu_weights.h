// Moves a weight between PyTorch's memory, in any dtype, and registers that have a lane for each output channel.
#pragma once

#include "conv/cpu_rows.h"

namespace mmvto::conv {
namespace {

// Up to a register's worth of outputs and of inputs, with all their taps. The registers are in the order of the
// weight's memory, so that each square of them is one transpose away from it.
class WeightPiece {
 public:
  WeightPiece(const Weight& weight, Range outputs, Range inputs)
      : weight_(weight), outputs_(outputs), inputs_(inputs) {}

  MMVTO_INLINE Register& at(int64_t input, int64_t tap) {
    return registers_[weight_.channels_last ? tap * inputs_.count + input : input * weight_.taps + tap];
  }

  void read() {
    if (weight_.output_stride == 1) return read_lanes();
    for_each_square([&](auto* memory, Register* registers, int columns) MMVTO_BODY {
      Register square[kRegisterLanes];
#pragma GCC unroll 16
      for (int i = 0; i < kRegisterLanes; ++i) {
        square[i] = i < outputs_.count ? load_lanes(memory + i * weight_.output_stride, columns) : Register{};
      }
      transpose(square);
#pragma GCC unroll 16
      for (int i = 0; i < kRegisterLanes; ++i) registers[i] = square[i];
    });
  }

  void write(bool adds) {
    for_each_square([&](auto* memory, Register* registers, int columns) MMVTO_BODY {
      Register square[kRegisterLanes];
#pragma GCC unroll 16
      for (int i = 0; i < kRegisterLanes; ++i) square[i] = registers[i];
      transpose(square);
#pragma GCC unroll 16
      for (int i = 0; i < kRegisterLanes; ++i) {
        if (i >= outputs_.count) continue;
        auto* row = memory + i * weight_.output_stride;
        store_lanes(row, adds ? load_lanes(row, columns) + square[i] : square[i], columns);
      }
    });
  }

 private:
  template <class T>
  MMVTO_INLINE T* memory_of(int64_t input, int64_t tap, T) const {
    const int64_t offset = outputs_.first * weight_.output_stride + (inputs_.first + input) * weight_.input_stride;
    return static_cast<T*>(weight_.data) + offset + tap * weight_.tap_stride;
  }

  // Where the outputs are adjacent in memory already.
  void read_lanes() {
    with_type(weight_.dtype, [&](auto type) {
      for (int64_t input = 0; input < inputs_.count; ++input) {
        for (int64_t tap = 0; tap < weight_.taps; ++tap)
          at(input, tap) = load_lanes(memory_of(input, tap, type), int(outputs_.count));
      }
    });
  }

  // Calls body(memory, registers, columns) for each few registers whose values are adjacent in the first output's
  // memory.
  template <class Body>
  MMVTO_INLINE void for_each_square(Body body) {
    const bool by_tap = weight_.channels_last, is_one_run = !by_tap && weight_.input_stride == weight_.taps;
    const int64_t runs = is_one_run ? 1 : by_tap ? weight_.taps : inputs_.count;
    const int64_t length = is_one_run ? inputs_.count * weight_.taps : by_tap ? inputs_.count : weight_.taps;
    with_type(weight_.dtype, [&](auto type) MMVTO_BODY {
      for (int64_t run = 0; run < runs; ++run) {
        auto* memory = by_tap ? memory_of(0, run, type) : memory_of(run, 0, type);
        for (int64_t first = 0; first < length; first += kRegisterLanes) {
          body(memory + first, registers_ + run * length + first, lanes_from(first, length));
        }
      }
    });
  }

  const Weight weight_;
  const Range outputs_, inputs_;
  Register registers_[(9 + 1) * kRegisterLanes];  // a last square may reach beyond the nine taps
};

}  // namespace
}  // namespace mmvto::conv
