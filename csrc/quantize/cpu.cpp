// Cuts a tensor into tiles and spreads those over threads.
#include "quantize/cpu.h"

#include <algorithm>

#include "arithmetic.h"
#include "instruction_set.h"

namespace mmvto::quantize {
namespace {

constexpr int64_t kElementsWorthAThread = 1 << 15;

int threads_for(int64_t elements, int most) {
  return int(std::clamp<int64_t>(elements / kElementsWorthAThread, 1, most));
}

Scan make_scan(const ScanArgument& argument) {
  const auto& [samples, rows, columns, dtype, values, peaks, results] = argument;
  return {samples,
          rows,
          columns,
          DType(dtype),
          reinterpret_cast<void*>(values),
          reinterpret_cast<float*>(peaks),
          reinterpret_cast<float*>(results)};
}

void for_each_tile(const ProblemArgument& argument, int threads, void (*kernel)(const Problem&, Tile)) {
  const auto& [samples, pixels, channels, channels_last, dtype, values, codes, grids] = argument;
  const Problem p{samples,
                  pixels,
                  channels,
                  channels_last,
                  DType(dtype),
                  reinterpret_cast<void*>(values),
                  reinterpret_cast<uint8_t*>(codes),
                  reinterpret_cast<float*>(grids)};
  const int64_t runs = ceil_div(p.pixels, kRunPixels), strips = ceil_div(p.channels, kTileChannels);
#pragma omp parallel for schedule(static) num_threads(threads_for(p.samples* p.pixels* p.channels, threads))
  for (int64_t index = 0; index < p.samples * runs * strips; ++index) {
    const int64_t run = index / strips, sample = run / runs;
    const int64_t pixel = run % runs * kRunPixels, channel = index % strips * kTileChannels;
    const int64_t within = p.channels_last ? pixel * p.channels + channel : channel * p.pixels + pixel;
    float* least = p.grids + 2 * run * p.channels + channel;
    kernel(p, {sample * p.pixels * p.channels + within, std::min(p.pixels - pixel, kRunPixels),
               std::min(p.channels - channel, kTileChannels), least, least + p.channels});
  }
}

}  // namespace

void encode_cpu(const ProblemArgument& p, int threads) { for_each_tile(p, threads, MMVTO_ACTIVE(tiles).encode); }
void decode_cpu(const ProblemArgument& p, int threads) { for_each_tile(p, threads, MMVTO_ACTIVE(tiles).decode); }

void column_extremes_cpu(const ScanArgument& argument, int64_t parts, int threads) {
  const Scan scan = make_scan(argument);
  const auto kernel = MMVTO_ACTIVE(tiles).column_extremes;
#pragma omp parallel for schedule(static) num_threads(threads_for(scan.samples* scan.rows* scan.columns, threads))
  for (int64_t part = 0; part < scan.samples * parts; ++part) {
    kernel(scan, part * scan.rows / parts, (part + 1) * scan.rows / parts, scan.results + part * 2 * scan.columns);
  }
}

void row_grids_cpu(const ScanArgument& argument, int threads) {
  const Scan scan = make_scan(argument);
  const auto kernel = MMVTO_ACTIVE(tiles).row_grid;
#pragma omp parallel for schedule(static) num_threads(threads_for(scan.samples* scan.rows* scan.columns, threads))
  for (int64_t sample = 0; sample < scan.samples; ++sample) kernel(scan, sample);
}

}  // namespace mmvto::quantize
