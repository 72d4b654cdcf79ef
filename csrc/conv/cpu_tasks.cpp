// A conv's three passes as matmuls on packed tiles, with no im2col: 2 · taps · inputs · outputs FLOPs a position each.
//
// Forward and input gradient:  sums[position, output]     = Σ over taps and inputs of  tile · weight
// Weight gradient:             sums[(tap, input), output] = Σ over positions of        tile · grad_out
//
// A tile is packed once with its halo, and the norm is applied then, so the activated map exists only in the cache. A
// pixel's channels lie next to its neighbour's, so one row of the kernel is one run of words, and a tap is an offset.
#define MMVTO_AVX512_REGISTERS 4

#include "conv/cpu_tasks.h"

#include "conv/cpu_int8.h"
#include "conv/cpu_weights.h"

namespace mmvto::conv {
namespace {

template <class Terms>
constexpr bool kIsInt8 = std::is_same_v<Terms, Codes>;
// What an activation must be as exact as.
template <class Terms>
using PrecisionOf = std::conditional_t<kIsInt8<Terms>, BFloat16, typename Terms::Element>;

// Outputs are cut into panels as wide as a patch of the matmul.
MMVTO_INLINE int64_t panel_lanes(int64_t outputs) { return lesser(round_up(outputs, kRegisterLanes), kPatchLanes); }

// The packed weight is [phase][panel][slice][tap][word][lane], where a slice is as many inputs as one matmul sums over,
// and a phase is one of the four convs of a transposed 2×2.
template <class Terms>
struct PackedWeight {
  const int64_t taps, words, lanes, panels, phases;
  const int64_t slice_words = taps == 1 ? 128 : taps == 4 ? 32 : 16;  // a panel's slice fits the L1 cache

  explicit PackedWeight(const Convolution& p)
      : taps(p.window.size * p.window.size),
        words(ceil_div(p.in.channels, Terms::kDepth)),
        lanes(panel_lanes(p.out.channels)),
        panels(ceil_div(p.out.channels, lanes)),
        phases(p.spread * p.spread) {}

  int64_t floats() const { return round_up(phases * panels * taps * words * lanes, kLineFloats); }
  int64_t words_from(int64_t slice_start) const { return lesser(slice_words, words - slice_start); }
  int64_t offset(int64_t phase, int64_t output, int64_t slice_start) const {
    return ((phase * panels + output / lanes) * words + slice_start) * taps * lanes;
  }
};

// `slice` is where the slice and panel of this piece start, in phase 0. The next phase is `phase_stride` further on.
template <class Terms>
void pack_piece(const Convolution& p, const PackedWeight<Terms>& format, int64_t output, int64_t input, float* slice,
                int64_t phase_stride) {
  const int inputs = lanes_from(input, p.in.channels);
  WeightPiece piece(p.weight, {output, lanes_from(output, p.out.channels)}, {input, inputs});
  piece.read();
  if constexpr (kIsInt8<Terms>) round_piece(piece, p, output, input);
  const int64_t word = input / Terms::kDepth, slice_start = word - word % format.slice_words;
  for (int64_t source = 0; source < p.weight.taps; ++source) {
    const int64_t phase = p.spread == 2 ? source : 0, tap = p.reverses_taps ? format.taps - 1 - source : source - phase;
    const int64_t row = tap * format.words_from(slice_start) + word - slice_start;
    const Matrix to = Matrix{slice + phase * phase_stride, format.lanes}.from(row, output % format.lanes);
    for (int first = 0; first < inputs; first += Terms::kDepth) {
      Register rows[Terms::kDepth];
      for (int i = 0; i < Terms::kDepth; ++i) rows[i] = first + i < inputs ? piece.at(first + i, source) : Register{};
      *to.registers(first / Terms::kDepth) = Terms::across(rows);
    }
  }
}

template <class Terms>
int64_t pack_weight(const Convolution& p, int64_t strip, float* packed) {
  const PackedWeight<Terms> format(p);
  const bool by_output = p.weight.output_stride >= p.weight.input_stride;
  const int64_t outer = strip * kRegisterLanes;
  for (int64_t inner = 0; packed && inner < (by_output ? p.in : p.out).channels; inner += kRegisterLanes) {
    const int64_t output = by_output ? outer : inner, input = by_output ? inner : outer, word = input / Terms::kDepth;
    float* slice = packed + format.offset(0, output, word - word % format.slice_words);
    pack_piece(p, format, output, input, slice, format.offset(1, 0, 0));
  }
  return format.floats();
}

template <class Terms>
void pack_slice(const Convolution& p, const PackedWeight<Terms>& format, Range outputs, Range inputs, float* slice) {
  for (int64_t output = 0; output < outputs.count; output += kRegisterLanes) {
    for (int64_t input = 0; input < inputs.count; input += kRegisterLanes) {
      pack_piece(p, format, outputs.first + output, inputs.first + input, slice, 0);
    }
  }
}

// The packed tile is [slice][row][column][word]. Its rows are packed as the first panel needs them, and each row of
// sums is finished as soon as its last slice is in, so reads and writes of memory are spread among the matmuls. With no
// `packed` weight, each slice of it is packed when its turn comes, having been fetched during the last.
template <class Terms>
int64_t convolve(const Convolution& p, const Tiling& tiling, const Tile& tile, Range outputs, const float* packed,
                 double* statistics, float* scratch) {
  using Element = typename Terms::Element;
  const PackedWeight<Terms> format(p);
  const Window window = p.window;
  const int64_t rows = window.span(tiling.tile_height), columns = window.span(tiling.tile_width);
  const int64_t rows_of_sums = format.words > format.slice_words ? tiling.tile_height : 1;
  Arena arena{scratch};
  float* const pixels = arena.take(rows * columns, format.words).data;
  const Matrix all_sums = arena.take(rows_of_sums * tiling.tile_width, format.lanes);
  float* const own_slice = arena.take(format.taps * format.slice_words, format.lanes).data;
  const Matrix weight_sums = arena.take(kIsInt8<Terms>, format.lanes);
  if (!scratch) return arena.used;

  const auto source = [&](int64_t row, int64_t channel) {
    const int64_t top = tile.rows.first * window.stride(), left = tile.columns.first * window.stride();
    return Place{
        tile.sample, top + row - window.padding(),      left - window.padding(), window.span(tile.columns.count),
        channel,     lanes_from(channel, p.in.channels)};
  };
  Lookahead lookahead, weights_ahead;
  const int64_t end = outputs.first + outputs.count, slice_inputs = format.slice_words * Terms::kDepth;
  const auto inputs_from = [&](int64_t input) { return Range{input, lesser(slice_inputs, p.in.channels - input)}; };
  for (int64_t output = outputs.first; output < end; output += format.lanes) {
    const int64_t width = lesser(end - output, format.lanes);
    for (int phase = 0; phase < format.phases; ++phase) {
      const auto target = [&](int64_t row, int64_t channel) {
        return Place{tile.sample,
                     (tile.rows.first + row) * p.spread + phase / 2,
                     tile.columns.first * p.spread + phase % 2,
                     tile.columns.count,
                     channel,
                     lanes_from(channel, end),
                     p.spread};
      };
      for (int64_t start = 0; start < format.words; start += format.slice_words) {
        const int64_t words = format.words_from(start), input = start * Terms::kDepth, inputs = words * Terms::kDepth;
        const Matrix slice{pixels + rows * columns * start, columns * words};
        const Matrix weight{packed ? const_cast<float*>(packed) + format.offset(phase, output, start) : own_slice,
                            format.lanes};
        const bool packs = output == outputs.first && phase == 0, finishes = start + words == format.words;
        if (!packed) {
          pack_slice(p, format, {output, width}, inputs_from(input), own_slice);
          const int64_t next = finishes ? output + format.lanes : output;
          weights_ahead.clear();
          weights_ahead.add(p.weight, {next, lesser(end - next, format.lanes)},
                            inputs_from(finishes ? 0 : input + inputs));
        }
        const Result how = start == 0 ? Result::replaces : Result::adds;
        if constexpr (kIsInt8<Terms>) sum_columns(weight_sums, weight, format.taps * words, width, how);
        for (int64_t row = 0, ready = 0; row < tile.rows.count; ++row) {
          lookahead.clear();
          if (packs) {
            for (; ready < window.span(row + 1); ++ready) {
              for (int64_t channel = 0; channel < inputs; channel += kRegisterLanes) {
                const Pixels<Element> to{reinterpret_cast<Element*>(slice.at(ready)) + channel, inputs,
                                         lanes_from(channel, inputs)};
                const Place at = source(ready, input + channel);
                if constexpr (kIsInt8<Terms>) {
                  read_row<PrecisionOf<Terms>>(RoundedPixels(to, p, at), p.in, at);
                } else {
                  read_row<PrecisionOf<Terms>>(to, p.in, at);
                }
              }
            }
            for (int next = 0; next < window.stride(); ++next) {
              lookahead.add(p.in, source(ready + next, input), inputs_from(input).count);
            }
          }
          if (finishes) {
            for (const Map* map : {&p.residual, &p.x, &p.out}) lookahead.add(*map, target(row, output), width);
          }
          lookahead.add(weights_ahead, row, tile.rows.count);

          const Matrix sums = all_sums.from(row % rows_of_sums * tiling.tile_width);
          const Matrix positions{slice.at(row * window.stride()), words * window.stride()};
          const Runs kernel_rows{window.size * words, window.size, slice.row_stride};
          multiply<Terms>(sums, positions, weight, tile.columns.count, width, kernel_rows, how,
                          lookahead.over(patches_in(tile.columns.count, width) * format.taps * words));
          for (int64_t lane = 0; finishes && lane < width; lane += kRegisterLanes) {
            const Pixels<float> finished{sums.at(0, lane), sums.row_stride};
            const Place at = target(row, output + lane);
            if constexpr (kIsInt8<Terms>) scale_sums(p, finished, at, weight_sums.from(0, lane));
            (p.x.data ? finish_backward<PrecisionOf<Terms>> : finish_forward)(p, finished, at, statistics);
          }
        }
      }
    }
  }
  return arena.used;
}

// Packs one row from each of a group's tiles, a register of channels at a time: word i of a pixel has tile i's value.
// `place(tile)` is that tile's row. int8 codes are scaled by `peaks`, and stand for 0 at `zero`.
template <class Terms, class Locate>
MMVTO_INLINE void pack_across(const Pixels<float> to, int64_t pixels, const Map& map, const float* peaks, float zero,
                              const Matrix staged, Locate place) {
  Place at[Terms::kDepth];
  bool is_plain = !map.coefficients;
  for (int i = 0; i < Terms::kDepth; ++i) {
    at[i] = place(i);
    is_plain &= 0 <= at[i].row && at[i].row < map.height && 0 <= at[i].column && at[i].column + pixels <= map.width;
  }
  const Register factors = kIsInt8<Terms> ? kMostCode / peaks_at(peaks, map, at[0]) : Register{};
  const auto interleave = [=](auto row_of) MMVTO_BODY {
    decltype(row_of(0)) from[Terms::kDepth];
    for (int i = 0; i < Terms::kDepth; ++i) from[i] = row_of(i);
    for (int64_t pixel = 0; pixel < pixels; ++pixel) {
      Register rows[Terms::kDepth];
#pragma GCC unroll 4
      for (int i = 0; i < Terms::kDepth; ++i) {
        rows[i] = load_lanes(from[i].data + pixel * from[i].stride, from[i].lanes);
        if constexpr (kIsInt8<Terms>) rows[i] = clamp(rows[i] * factors, kMostCode) + (kRounder + zero);
      }
      store_lanes(to.data + pixel * to.stride, Terms::across(rows), to.lanes);
    }
  };
  if (is_plain) {
    return with_type(map.dtype, [&](auto type) MMVTO_BODY {
      interleave([&](int i) MMVTO_BODY { return pixels_of(map, at[i], type); });
    });
  }
  const auto staged_row = [&](int i) MMVTO_BODY { return Pixels<float>{staged.at(i), kRegisterLanes}; };
  for (int i = 0; i < Terms::kDepth; ++i) read_row<PrecisionOf<Terms>>(staged_row(i), map, at[i]);
  interleave(staged_row);
}

// A block's sums are [panel][slice][tap][input][lane], where a slice is one register of inputs.
MMVTO_INLINE Matrix sums_of(float* partial, const Block& block, int64_t taps, int64_t output, int64_t input) {
  const int64_t lanes = panel_lanes(block.outputs.count), inputs = round_up(block.inputs.count, kRegisterLanes);
  return Matrix{partial, lanes}.from((output / lanes * inputs + input) * taps, output % lanes);
}

void write_block(const WeightGradient& p, const Block& block, Range outputs, float* partials, int64_t count,
                 int64_t stride) {
  for (int64_t output = outputs.first; output < outputs.first + outputs.count; output += kRegisterLanes) {
    for (int64_t input = 0; input < block.inputs.count; input += kRegisterLanes) {
      const int inputs = lanes_from(input, block.inputs.count);
      const Range own{block.outputs.first + output, lanes_from(output, outputs.first + outputs.count)};
      WeightPiece piece(p.grad, own, {block.inputs.first + input, inputs});
      const Matrix sums = sums_of(partials, block, p.grad.taps, output, input);
      for (int64_t tap = 0; tap < p.grad.taps; ++tap) {
        for (int i = 0; i < inputs; ++i) {
          const Matrix parts{sums.at(tap * inputs + i), stride};
          Register total = *parts.registers(0);
          for (int64_t part = 1; part < count; ++part) total += *parts.registers(part);
          piece.at(i, tap) = total;
        }
      }
      piece.write(p.adds);
    }
  }
}

// A word pairs the same place in different tiles, and not neighbouring pixels, so that every tap is still an offset.
// The packed input is [slice][row][column][input], and the packed gradient [panel][row][column][lane].
template <class Terms>
int64_t sum_block(const WeightGradient& p, const Tiling& tiling, const Block& block, bool writes, float* partial,
                  float* scratch) {
  const Window window = p.window;
  const int64_t height = tiling.tile_height, width = tiling.tile_width, lanes = panel_lanes(block.outputs.count);
  const int64_t rows = window.span(height), columns = window.span(width);
  Arena arena{scratch};
  float* const pixels = arena.take(rows * columns, block.inputs.count).data;
  const Matrix grads = arena.take(ceil_div(block.outputs.count, lanes) * height * width, lanes);
  const Matrix staged = arena.take(Terms::kDepth, columns * kRegisterLanes);
  const Matrix grad_sums = arena.take(kIsInt8<Terms>, lanes);
  const Matrix integer_sums = arena.take(kIsInt8<Terms> * window.size * kRegisterLanes, lanes);
  if (!scratch) return arena.used;

  const auto source = [&](const Tile& tile, int64_t row, int64_t input) {
    const int64_t top = tile.rows.first * window.stride(), left = tile.columns.first * window.stride();
    return Place{tile.sample, top + row - window.padding(), left - window.padding(),
                 columns,     block.inputs.first + input,   lanes_from(input, block.inputs.count)};
  };
  const auto gradient = [&](const Tile& tile, int64_t row, int64_t output) {
    return Place{tile.sample, tile.rows.first + row,        tile.columns.first,
                 width,       block.outputs.first + output, lanes_from(output, block.outputs.count)};
  };
  const auto slice_of = [&](int64_t input) {
    const int inputs = lanes_from(input, block.inputs.count);
    return Pixels<float>{pixels + rows * columns * input, inputs, inputs};
  };
  const auto panel_of = [&](int64_t output, int64_t row) {
    return grads.from((output / lanes * height + row) * width, output % lanes);
  };
  const int64_t kernel_row_patches = patches_in(window.size * lanes_from(0, block.inputs.count), lanes);
  const int64_t panel_words =
      ceil_div(block.inputs.count, kRegisterLanes) * window.size * kernel_row_patches * height * width;

  Lookahead lookahead;
  for (int64_t group = block.groups.first; group < block.groups.first + block.groups.count; ++group) {
    const bool is_last = group + 1 == block.groups.first + block.groups.count;
    Tile tiles[Terms::kDepth];
    lookahead.clear();
    for (int i = 0; i < Terms::kDepth; ++i) {
      tiles[i] = tiling[group * Terms::kDepth + i];
      if (is_last) continue;
      const Tile next = tiling[(group + 1) * Terms::kDepth + i];
      for (int64_t row = 0; row < rows; ++row) lookahead.add(p.in, source(next, row, 0), block.inputs.count);
      for (int64_t row = 0; row < height; ++row) lookahead.add(p.grad_out, gradient(next, row, 0), block.outputs.count);
    }
    Fetcher fetcher = lookahead.over(ceil_div(block.outputs.count, lanes) * panel_words);
    for (int64_t row = 0; row < rows; ++row) {
      for (int64_t input = 0; input < block.inputs.count; input += kRegisterLanes) {
        Pixels<float> to = slice_of(input);
        to.data += row * columns * to.stride;
        pack_across<Terms>(to, columns, p.in, p.rounding.input_peaks, kUnsignedZero, staged,
                           [&](int i) { return source(tiles[i], row, input); });
      }
      for (int64_t output = 0; row < height && output < block.outputs.count; output += kRegisterLanes) {
        const Pixels<float> to{panel_of(output, row).data, lanes};
        pack_across<Terms>(to, width, p.grad_out, p.rounding.output_peaks, 0, staged,
                           [&](int i) { return gradient(tiles[i], row, output); });
      }
    }

    for (int64_t output = 0; output < block.outputs.count; output += lanes) {
      // A finished panel is written while its sums are in the cache. With one group, the next panel reuses their place.
      const Range outputs{block.outputs.first + output, lesser(block.outputs.count - output, lanes)};
      float* const panel =
          writes && block.groups.count == 1 ? partial : sums_of(partial, block, p.grad.taps, output, 0).data;
      if (writes && is_last) {
        lookahead.clear();
        lookahead.add(p.grad, outputs, block.inputs);
        fetcher = lookahead.over(panel_words);
      }
      const Result how = group == block.groups.first ? Result::replaces : Result::adds;
      if constexpr (kIsInt8<Terms>)
        sum_columns(grad_sums, panel_of(output, 0), height * width, outputs.count, Result::replaces);
      for (int64_t input = 0; input < block.inputs.count; input += kRegisterLanes) {
        const Pixels<float> slice = slice_of(input);
        const int64_t pitch = columns * slice.stride,
                      run = window.size * slice.stride;  // a kernel row's taps and inputs
        const Runs positions{width, height, window.stride() * pitch};
        for (int kernel_row = 0; kernel_row < window.size; ++kernel_row) {
          const Matrix taps{slice.data + kernel_row * pitch, 1, window.stride() * slice.stride};
          const Matrix sums = sums_of(panel, block, p.grad.taps, 0, input).from(kernel_row * run);
          multiply<Terms>(kIsInt8<Terms> ? integer_sums : sums, taps, panel_of(output, 0), run, outputs.count,
                          positions, kIsInt8<Terms> ? Result::replaces : how, fetcher);
          if constexpr (kIsInt8<Terms>) {
            scale_sums(p, sums, integer_sums, grad_sums, source(tiles[0], 0, input), outputs, how);
          }
        }
      }
      const Block from_this_panel{block.inputs, {outputs.first, block.outputs.count}, block.groups};
      if (writes && is_last) write_block(p, from_this_panel, {0, outputs.count}, panel, 1, 0);
    }
  }
  return arena.used;
}

template <class Terms>
int64_t spin(int64_t rounds) {
  constexpr int kSums = 6 * kPatchRegisters;
  volatile float opaque = 0;  // so that the compiler can neither merge the sums nor drop them
  using Sum = typename Terms::Sum;
  Sum sums[kSums];
  for (Sum& sum : sums) sum = Sum(opaque - Register{});
  const float word = opaque;
  for (int64_t round = 0; round < rounds; ++round) {
#pragma GCC unroll 24
    for (int i = 0; i < kSums; ++i) sums[i] = Terms::multiply_add(sums[i], word, Register(sums[i]));
  }
  for (const Sum& sum : sums) opaque = float(sum[0]);
  return rounds * kSums * kRegisterLanes * Terms::kDepth;
}

template <class Body>
MMVTO_INLINE auto with_terms_or_codes(DType dtype, Body body) {
  return dtype == DType::int8 ? body(Codes{}) : with_terms(dtype, body);
}

}  // namespace

#define MMVTO_WITH_TERMS(dtype, call)          \
  with_terms_or_codes(dtype, [&](auto terms) { \
    using Terms = decltype(terms);             \
    return call;                               \
  })

// The build names the table after the instruction set.
const Tasks MMVTO_TABLE{
    [](DType dtype) { return MMVTO_WITH_TERMS(dtype, (Operands{Terms::kDepth, kRegisterLanes, kPatchLanes})); },
    [](const Convolution& p, auto... rest) { return MMVTO_WITH_TERMS(p.dtype, pack_weight<Terms>(p, rest...)); },
    [](const Convolution& p, const Tiling& tiling, const Tile& tile, auto... rest) {
      return MMVTO_WITH_TERMS(p.dtype, convolve<Terms>(p, tiling, tile, rest...));
    },
    [](const WeightGradient& p, const Tiling& tiling, const Block& block, auto... rest) {
      return MMVTO_WITH_TERMS(p.dtype, sum_block<Terms>(p, tiling, block, rest...));
    },
    write_block,
    [](DType dtype, int64_t rounds) { return MMVTO_WITH_TERMS(dtype, spin<Terms>(rounds)); },
};

}  // namespace mmvto::conv
