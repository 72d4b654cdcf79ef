// The work on one row of pixels before and after a matmul: the norm and SiLU on the way in, and the epilogues.
//
// Each loop takes one register of channels, whose coefficients and sums then stay in registers, and several pixels at a
// time, whose chains of instructions overlap. They copy what they need, since a store might alias anything else.
#pragma once

#include <type_traits>

#include "conv/cpu_tasks.h"
#include "matmul.h"
#include "norm/math.h"

namespace mmvto::conv {
namespace {

// One register's channels of evenly spaced pixels. A vector holds `count` of them, one in each of its registers.
template <class T>
struct Pixels {
  T* data;
  int64_t stride;
  int lanes = kRegisterLanes;

  MMVTO_INLINE Floats load(int64_t pixel, int count) const {
    return by_register(
        [&](int i) MMVTO_BODY { return i < count ? load_lanes(data + (pixel + i) * stride, lanes) : Register{}; });
  }
  // Returns the values as they were rounded, and 0 beyond `count`.
  MMVTO_INLINE Floats store(int64_t pixel, int count, const Floats& values) const {
    return by_register([&](int i) MMVTO_BODY {
      return i < count ? store_lanes(data + (pixel + i) * stride, values.part[i], lanes) : Register{};
    });
  }
};

template <class Body>
MMVTO_INLINE void for_pixels(int64_t pixels, Body body) {
  int64_t pixel = 0;
  for (; pixel + kRegisters <= pixels; pixel += kRegisters) body(pixel, kRegisters);
  if (pixel < pixels) body(pixel, int(pixels - pixel));
}

// Where such pixels lie in a map. `spacing` is in pixels.
struct Place {
  int64_t sample, row, column, pixels, channel;
  int lanes, spacing = 1;
};

template <class T>
MMVTO_INLINE Pixels<T> pixels_of(const Map& map, const Place& at, T) {
  T* data = static_cast<T*>(map.data) + map.offset(at.sample, at.row, at.column) + at.channel;
  return {data, map.channels * at.spacing, at.lanes};
}

MMVTO_INLINE int lanes_from(int64_t channel, int64_t end) { return int(lesser(end - channel, kRegisterLanes)); }
MMVTO_INLINE Floats repeated(Register value) {
  return by_register([&](int) MMVTO_BODY { return value; });
}

MMVTO_INLINE Register sum_of_pixels(const Floats& values) {
  Register total{};
  for (const Register& one : values.part) total += one;
  return total;
}

// Beyond the map's channels the coefficients are 0, and so is the activation.
struct Activator {
  Floats center, gain, offset;

  MMVTO_INLINE Activator(const Map& map, const Place& at) {
    const auto row = [&](int index) MMVTO_BODY {
      return repeated(
          load_lanes(map.coefficients + (index * map.samples + at.sample) * map.channels + at.channel, at.lanes));
    };
    center = row(norm::kCenter), gain = row(norm::kGain), offset = row(norm::kOffset);
  }
  template <class Precision>
  MMVTO_INLINE norm::Activation<Floats> of(const Floats& centered, Precision) const {
    const Floats z = norm::pre_activation(centered, gain, offset);
    return norm::activate<true>(z, [](Floats v) MMVTO_BODY { return sigmoid<Precision>(v); });
  }
};

// Copies pixels as operands of `Precision`, activated if the map has coefficients. Those outside the map are 0.
template <class Precision, class Operands>
void read_row(const Operands to, const Map& map, Place at) {
  const bool is_inside = 0 <= at.row && at.row < map.height;
  const int64_t before = at.column < 0, end = is_inside ? lesser(at.pixels, map.width - at.column) : before;
  if (before) to.store(0, 1, 0);
  for (int64_t pixel = end; pixel < at.pixels; ++pixel) to.store(pixel, 1, 0);
  if (!is_inside) return;
  at.column += before;
  with_type(map.dtype, [&](auto type) MMVTO_BODY {
    const auto from = pixels_of(map, at, type);
    if (!map.coefficients) {
      return for_pixels(end - before, [=](int64_t pixel, int count)
                                          MMVTO_BODY { to.store(before + pixel, count, from.load(pixel, count)); });
    }
    const Activator activator(map, at);
    for_pixels(end - before, [=](int64_t pixel, int count) MMVTO_BODY {
      to.store(before + pixel, count, activator.of(from.load(pixel, count) - activator.center, Precision{}).value);
    });
  });
}

// out = sums + bias + residual. The moments come from a second look at the rounded row, whose own mean is subtracted
// first, so a mean far from 0 cancels nothing.
inline void finish_forward(const Convolution& p, const Pixels<float> sums, const Place at, double* statistics) {
  if (p.residual.data) {
    with_type(p.residual.dtype, [&](auto type) {
      const auto residual = pixels_of(p.residual, at, type);
      for_pixels(at.pixels, [=](int64_t pixel, int count) MMVTO_BODY {
        sums.store(pixel, count, sums.load(pixel, count) + residual.load(pixel, count));
      });
    });
  }
  const Floats bias = p.bias ? repeated(load_lanes(p.bias + at.channel, at.lanes)) : 0;
  Floats total = 0;
  with_type(p.out.dtype, [&](auto type) MMVTO_BODY {
    const auto out = pixels_of(p.out, at, type);
    for_pixels(at.pixels, [=, &total](int64_t pixel, int count) MMVTO_BODY {
      total = total + sums.store(pixel, count, out.store(pixel, count, sums.load(pixel, count) + bias));
    });
  });
  if (!statistics) return;
  const Register mean = sum_of_pixels(total) / float(at.pixels);
  Floats deviations = 0, squares = 0;
  for_pixels(at.pixels, [&](int64_t pixel, int count) MMVTO_BODY {
    const Floats values = sums.load(pixel, count);
    const Floats deviation =
        by_register([&](int i) MMVTO_BODY { return i < count ? values.part[i] - mean : Register{}; });
    deviations = deviations + deviation, squares = squares + deviation * deviation;
  });
  const Register first = sum_of_pixels(deviations), second = sum_of_pixels(squares);
  for (int lane = 0; lane < at.lanes; ++lane) {
    const double pivot = mean[lane], pivots = pivot * double(at.pixels);
    statistics[at.channel + lane] += pivots + first[lane];
    statistics[p.out.channels + at.channel + lane] += (pivots + 2.0 * first[lane]) * pivot + second[lane];
  }
}

// out = dz, which has x's dtype, and the norm's two sums.
template <class Precision>
void finish_backward(const Convolution& p, const Pixels<float> sums, const Place at, double* statistics) {
  const Activator activator(p.x, at);
  Floats dz_sum = 0, dz_centered_sum = 0;
  with_type(p.x.dtype, [&](auto type) MMVTO_BODY {
    const auto x = pixels_of(p.x, at, type), out = pixels_of(p.out, at, type);
    for_pixels(at.pixels, [=, &dz_sum, &dz_centered_sum](int64_t pixel, int count) MMVTO_BODY {
      const Floats centered = x.load(pixel, count) - activator.center;
      const Floats dz = sums.load(pixel, count) * activator.of(centered, Precision{}).derivative;
      out.store(pixel, count, dz);
      dz_sum = dz_sum + dz, dz_centered_sum = dz_centered_sum + dz * centered;
    });
  });
  const Register first = sum_of_pixels(dz_sum), second = sum_of_pixels(dz_centered_sum);
  for (int lane = 0; lane < at.lanes; ++lane) {
    statistics[at.channel + lane] += first[lane], statistics[p.out.channels + at.channel + lane] += second[lane];
  }
}

// Fetches the lines of a list at an even pace, one at most for each word of a matmul. A burst would mostly be dropped.
struct Fetcher {
  static constexpr int kFractionBits = 16;
  const char* const* lines;
  int64_t position, pace;

  MMVTO_INLINE void operator()() { __builtin_prefetch(lines[position >> kFractionBits]), position += pace; }
};

// The cache lines that will be needed next, so that memory works while the matmuls run.
class Lookahead {
 public:
  // Of `channels` from `at.channel` on.
  void add(const Map& map, const Place& at, int64_t channels) {
    if (!map.data || at.row < 0 || at.row >= map.height) return;
    const int64_t size = size_of(map.dtype), column = at.column < 0 ? 0 : at.column;
    int64_t pixels = lesser(at.pixels, map.width - column), bytes = channels * size;
    if (channels == map.channels && at.spacing == 1) bytes *= pixels, pixels = 1;
    const char* pixel = static_cast<char*>(map.data) + (map.offset(at.sample, at.row, column) + at.channel) * size;
    for (; pixels > 0; --pixels, pixel += map.channels * at.spacing * size) add(pixel, bytes);
  }
  void add(const Weight& weight, Range outputs, Range inputs) {
    if (outputs.count <= 0) return;
    const bool by_output = weight.output_stride >= weight.input_stride;
    const int64_t size = size_of(weight.dtype), runs = weight.channels_last ? weight.taps : 1;
    const int64_t first = outputs.first * weight.output_stride + inputs.first * weight.input_stride;
    for (int64_t outer = 0; outer < (by_output ? outputs : inputs).count; ++outer) {
      for (int64_t run = 0; run < runs; ++run) {
        const int64_t offset =
            first + outer * (by_output ? weight.output_stride : weight.input_stride) + run * weight.tap_stride;
        add(static_cast<char*>(weight.data) + offset * size,
            (by_output ? inputs : outputs).count * weight.taps / runs * size);
      }
    }
  }
  // One of `parts` equal shares of another's lines.
  void add(const Lookahead& other, int64_t part, int64_t parts) {
    const int64_t end = other.count_ * (part + 1) / parts;
    for (int64_t line = other.count_ * part / parts; line < end && count_ < kMost; ++line)
      lines_[count_++] = other.lines_[line];
  }
  void clear() { count_ = 0; }

  // For matmuls that sum over at most so many words in all their patches.
  Fetcher over(int64_t words) {
    lines_[count_] = reinterpret_cast<const char*>(this);  // for an empty list
    return {lines_, 0, (lesser(count_, words) << Fetcher::kFractionBits) / words};
  }

 private:
  static int64_t size_of(DType dtype) { return dtype == DType::float32 ? 4 : 2; }
  void add(const char* start, int64_t bytes) {
    const int64_t first = count_, lines = lesser(ceil_div(bytes, 64), kMost - first);
    for (int64_t line = 0; line < lines; ++line) lines_[first + line] = start + 64 * line;
    count_ = first + lines;
  }

  static constexpr int64_t kMost = 8192;
  const char* lines_[kMost + 1];
  int64_t count_ = 0;
};

}  // namespace
}  // namespace mmvto::conv
