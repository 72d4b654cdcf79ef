// Cuts a tensor into tiles and spreads those over threads.
#include "quantize/cpu.h"

#include <algorithm>

#include "arithmetic.h"
#include "instruction_set.h"

namespace mmvto::quantize {
namespace {

constexpr int64_t kElementsWorthAThread = 1 << 15;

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
  threads = int(std::clamp<int64_t>(p.samples * p.pixels * p.channels / kElementsWorthAThread, 1, threads));
#pragma omp parallel for schedule(static) num_threads(threads)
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

}  // namespace mmvto::quantize
