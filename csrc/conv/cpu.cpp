// Cuts a conv into tasks and spreads them over threads. No two tasks write the same element, and their partial sums
// merge in a fixed order. The sizes were tuned on a Zen 5 (48 KB of L1, 1 MB of L2) at the `base` model's levels.
#include "conv/cpu.h"

#include <omp.h>

#include <algorithm>
#include <numeric>
#include <vector>

#include "conv/cpu_tasks.h"
#include "instruction_set.h"

namespace mmvto::conv {
namespace {

constexpr double kLeastThreadMultiplies = 5e5;  // less than this is not worth waking a thread for

// A tile's packed input stays in the L2 cache, but the tile has enough pixels to repay reading the whole weight.
constexpr int64_t kTileWords = 1 << 16, kLeastTilePixels = 256, kMostTilePixels = 2048;
constexpr int64_t kWideTilePixels = 512;  // where each tile reads the weight, or its gradient's sums, from memory
constexpr int64_t kRowPixels = 48;        // a row up to this long is never cut
// A block's sums stay in the cache. A narrower one would pack, and activate, the same pixels more often.
constexpr int64_t kBlockInputs = 128, kBlockOutputs = 256;

const Tasks& active_tasks() { return MMVTO_ACTIVE(conv_tasks); }

// The size of the fewest equal pieces of at most `most`, in whole units.
int64_t even_size(int64_t total, int64_t most, int64_t unit = 1) {
  return round_up(ceil_div(total, ceil_div(total, std::max(most, unit))), unit);
}

Range share_of(int64_t total, int64_t part, int64_t parts, int64_t unit = 1) {
  const int64_t units = ceil_div(total, unit), first = part * units / parts * unit;
  return {first, std::min((part + 1) * units / parts * unit, total) - first};
}

// Into how many parts to cut each of a few tasks, so that every thread gets as many.
int64_t parts_for(int64_t tasks, int64_t threads) {
  return tasks >= 8 * threads ? 1 : std::min(threads / std::gcd(threads, tasks), ceil_div(8 * threads, tasks));
}

int threads_for(const Tiling& tiling, int64_t weights, int most) {
  const double multiplies = double(tiling.samples) * tiling.height * tiling.width * weights;
  return int(std::clamp<double>(multiplies / kLeastThreadMultiplies, 1, most));
}

// A 1×1 conv may cut a sample's pixels into rows anywhere. Short rows let the next be fetched while one is multiplied.
void reshape(std::initializer_list<Map*> maps) {
  const int64_t pixels = (*maps.begin())->height * (*maps.begin())->width;
  int64_t width = kRowPixels;
  while (pixels % width) --width;
  for (Map* map : maps) map->width = width >= kRowPixels / 3 ? width : pixels, map->height = pixels / map->width;
}

Tiling tile_up(const Map& grid, int spread, int64_t most_pixels) {
  const int64_t height = grid.height / spread, width = grid.width / spread;
  const int64_t most_width = height == 1           ? kLeastTilePixels
                             : width <= kRowPixels ? width
                                                   : std::max<int64_t>(32, most_pixels / 16);
  const int64_t tile_width = even_size(width, most_width);
  return {grid.samples, height, width, even_size(height, most_pixels / tile_width), tile_width};
}

// Merges the tiles' sums. Double has the digits to take the squared mean from the mean square of any fp32 data.
void write_statistics(const Convolution& p, const Tiling& tiling, double* sums) {
  const int64_t channels = p.out.channels, samples = p.out.samples, pixels = p.out.height * p.out.width;
  for (int64_t sample = 0; sample < samples; ++sample) {
    double* total = sums + sample * tiling.per_sample() * 2 * channels;
    for (int64_t tile = 1; tile < tiling.per_sample(); ++tile) {
      for (int64_t i = 0; i < 2 * channels; ++i) total[i] += total[tile * 2 * channels + i];
    }
    if (p.x.data) {
      std::copy_n(total, 2 * channels, p.statistics + sample * 2 * channels);
      continue;
    }
    for (int64_t channel = 0; channel < channels; ++channel) {
      const double mean = total[channel] / pixels, variance = total[channels + channel] / pixels - mean * mean;
      p.statistics[sample * channels + channel] = float(mean);
      p.statistics[(samples + sample) * channels + channel] = variance < 0 ? 0 : float(variance);
    }
  }
}

}  // namespace

void convolve(const Convolution& problem, int most_threads, const Allocate& allocate) {
  Convolution p = problem;
  if (p.weight.taps == 1) reshape({&p.in, &p.out, &p.residual, &p.x});
  const Tasks& tasks = active_tasks();
  const Operands operands = tasks.operands(p.dtype);

  // On a small map, reading a wide weight takes a good part of the matmuls' time. Each task then packs its own share as
  // it goes, which hides the reading.
  const bool is_small = p.out.samples * p.out.height * p.out.width <= 2 * kWideTilePixels;
  const bool packs_first = !is_small || p.spread == 2 || p.out.channels < 4 * operands.panel_lanes;
  const int64_t pixel_words = ceil_div(p.in.channels, operands.depth) * p.window.stride() * p.window.stride();
  const int64_t pixels =
      packs_first ? std::clamp(kTileWords / pixel_words, kLeastTilePixels, kMostTilePixels) : kWideTilePixels;
  const Tiling tiling = tile_up(p.out, p.spread, pixels);
  const int threads = threads_for(tiling, p.in.channels * p.out.channels * p.weight.taps, most_threads);
  const int64_t parts = std::min(parts_for(tiling.count(), threads), ceil_div(p.out.channels, operands.panel_lanes));

  const int64_t packed_floats = packs_first ? tasks.pack_weight(p, 0, nullptr) : 0;
  const int64_t scratch_floats = tasks.convolve(p, tiling, {}, {}, nullptr, nullptr, nullptr);
  float* packed = reinterpret_cast<float*>(allocate(packed_floats + threads * scratch_floats));
  std::vector<double> sums(p.statistics ? tiling.count() * 2 * p.out.channels : 0);
  const int64_t outermost = p.weight.output_stride >= p.weight.input_stride ? p.out.channels : p.in.channels;
#pragma omp parallel num_threads(threads)
  {
#pragma omp for schedule(dynamic)
    for (int64_t strip = 0; strip < (packs_first ? ceil_div(outermost, operands.register_lanes) : 0); ++strip) {
      tasks.pack_weight(p, strip, packed);
    }
    float* scratch = packed + packed_floats + omp_get_thread_num() * scratch_floats;
#pragma omp for schedule(guided) nowait
    for (int64_t task = 0; task < tiling.count() * parts; ++task) {
      const Range outputs = share_of(p.out.channels, task % parts, parts, operands.panel_lanes);
      double* own = p.statistics ? sums.data() + task / parts * 2 * p.out.channels : nullptr;
      tasks.convolve(p, tiling, tiling[task / parts], outputs, packs_first ? packed : nullptr, own, scratch);
    }
  }
  if (p.statistics) write_statistics(p, tiling, sums.data());
}

void weight_gradient(const WeightGradient& problem, int most_threads, const Allocate& allocate) {
  WeightGradient p = problem;
  if (p.grad.taps == 1) reshape({&p.in, &p.grad_out});
  const Tasks& tasks = active_tasks();
  const Operands operands = tasks.operands(p.dtype);

  // A word holds one pixel from each of `depth` tiles, so their count is best a multiple of that. In int8 they
  // must be of one sample, since each has its own scales.
  Tiling tiling = tile_up(p.grad_out, 1, kWideTilePixels / p.window.stride());
  if ((p.dtype == DType::int8 ? tiling.covering() : tiling.count()) % operands.depth) {
    const int64_t extent = tiling.height > 1 ? tiling.height : tiling.width;
    int64_t& size = tiling.height > 1 ? tiling.tile_height : tiling.tile_width;
    size = ceil_div(extent, round_up(ceil_div(extent, size), operands.depth));
  }
  if (p.dtype == DType::int8) tiling.multiple = operands.depth;
  const int64_t groups = ceil_div(tiling.count(), operands.depth);

  const int64_t widening = p.grad.taps == 1 ? 4 : 1;
  const int64_t inputs = even_size(p.in.channels, kBlockInputs * widening, operands.register_lanes);
  const int64_t outputs = even_size(p.grad_out.channels, kBlockOutputs * widening, operands.panel_lanes);
  const int64_t across = ceil_div(p.in.channels, inputs), blocks = across * ceil_div(p.grad_out.channels, outputs);
  const int threads = threads_for(tiling, p.in.channels * p.grad_out.channels * p.grad.taps, most_threads);
  const int64_t parts = std::min(parts_for(blocks, threads), groups);
  const auto block_of = [&](int64_t index, int64_t part) {
    const int64_t input = index % across * inputs, output = index / across * outputs;
    return Block{{input, std::min(inputs, p.in.channels - input)},
                 {output, std::min(outputs, p.grad_out.channels - output)},
                 share_of(groups, part, parts)};
  };

  // With one part, a thread writes each block out while it is in the cache, and uses the same partial for the next.
  const int64_t partial_floats = inputs * p.grad.taps * outputs, held = parts == 1 ? threads : blocks * parts;
  const int64_t scratch_floats = tasks.sum_block(p, tiling, block_of(0, 0), false, nullptr, nullptr);
  float* partials = reinterpret_cast<float*>(allocate(held * partial_floats + threads * scratch_floats));
#pragma omp parallel num_threads(threads)
  {
    float* scratch = partials + held * partial_floats + omp_get_thread_num() * scratch_floats;
#pragma omp for schedule(dynamic)
    for (int64_t task = 0; task < blocks * parts; ++task) {
      const Block block = block_of(task / parts, task % parts);
      float* partial = partials + (parts == 1 ? omp_get_thread_num() : task) * partial_floats;
      tasks.sum_block(p, tiling, block, parts == 1, partial, scratch);
    }
#pragma omp for schedule(dynamic) nowait
    for (int64_t task = 0; task < (parts == 1 ? 0 : blocks * parts); ++task) {
      const Block block = block_of(task / parts, 0);
      const Range share = share_of(block.outputs.count, task % parts, parts, operands.register_lanes);
      tasks.write_block(p, block, share, partials + task / parts * parts * partial_floats, parts, partial_floats);
    }
  }
}

double peak_flops(DType dtype, int threads) {
  constexpr int64_t kRounds = 1 << 22;  // some tens of milliseconds
  int64_t multiplies = 0;
  const double start = omp_get_wtime();
#pragma omp parallel num_threads(threads) reduction(+ : multiplies)
  multiplies += active_tasks().spin(dtype, kRounds);
  return 2.0 * multiplies / (omp_get_wtime() - start);
}

}  // namespace mmvto::conv
