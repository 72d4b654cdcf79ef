// The forward pass and the input gradient of a 3×3 conv on Hopper: out[channel, pixel] = Σ weight · halo.
//
// A block owns 128 output channels of one sample, and walks over every `splits`th tile of 32 × 8 pixels. Its warps are:
//
//   the loader      streams a tile's halo through the TMA, a *chunk* of 64 channels at a time, and the weights for it
//   three helpers   apply the norm and SiLU to each halo in place, so that the activated map is never written. Going
//                   backward, they write that map for the weight gradient
//   two warpgroups  each with 64 of the channels. They take *turns* at the tensor cores, a chunk at a time, so one's
//                   epilogue runs during the other's turn
#include "conv/cuda.h"
#include "conv/cuda_epilogues.cuh"

namespace mmvto::conv::cuda {
inline namespace maps {

constexpr int kTileRows = 32, kWarpgroups = 2, kHalos = 2, kHelperWarps = 3;
constexpr int kBlockChannels = kWarpgroups * kChunk, kHelpers = kHelperWarps * kWarpLanes;
constexpr int kThreads = (1 + kWarpgroups) * kWarpgroupThreads;
constexpr int kLoaderRegisters = 104, kWarpgroupRegisters = 200;
constexpr int kTurnBarrier = 1, kOutputBarrier = kTurnBarrier + kWarpgroups;  // named, one of each for a warpgroup
constexpr double kOverheadTiles = 0.25;
using Tiles = Tiling<kTileRows>;

struct Shared {
  SwizzledTile<Tiles::kHaloPixels> halos[kHalos];
  SwizzledTile<kChunk> weights[kTaps];
  SwizzledTile<Tiles::kPixels> outputs[kWarpgroups];  // each first holds what the epilogue reads
  Barrier halo_landed[kHalos], halo_ready[kHalos];
  Barrier weight_landed[kTaps], weight_free[kTaps];  // a phase for each turn
  Barrier output_ready[kWarpgroups];
};

struct Launch {
  CUtensorMap in, weight, out, read;
  Convolution problem;
  Tiles tiles;
  int chunks, channel_blocks, splits;
  Partial* partials;
};

struct Block {
  int sample, split, first_channel;

  __device__ __forceinline__ Block(const Launch& launch, int index)
      : sample(index / launch.channel_blocks / launch.splits),
        split(index / launch.channel_blocks % launch.splits),
        first_channel(index % launch.channel_blocks * kBlockChannels) {}
};

// The input gradient reads the forward pass's weight, down its columns and with the taps reversed.
template <bool Transposed>
__device__ __forceinline__ void load_weights(const Launch& launch, Shared& shared, int warpgroup, int input,
                                             int output) {
  for (int tap = 0; tap < kTaps; ++tap) {
    shared.weight_free[tap].wait(warpgroup - 1);
    shared.weight_landed[tap].arrive_expecting(shared.weights[tap].kBytes);
    const int4 at = Transposed ? int4{output, kTaps - 1 - tap, input, 0} : int4{input, tap, output, 0};
    load_box(&shared.weights[tap], launch.weight, at, shared.weight_landed[tap]);
  }
}

// The block's `count`th halo, if it has so many.
__device__ __forceinline__ void load_halo(const Launch& launch, const Block& block, Shared& shared, int count) {
  const int tile = block.split + count / launch.chunks * launch.splits, slot = count % kHalos;
  if (tile >= launch.tiles.per_sample) return;
  shared.halo_landed[slot].arrive_expecting(shared.halos[slot].kBytes);
  const int4 at = launch.tiles.corner(block.sample, tile).halo_box(count % launch.chunks * kChunk);
  load_box(&shared.halos[slot], launch.in, at, shared.halo_landed[slot]);
}

// Once a chunk's first weights have all found room, both turns at the chunk before are over, and its halo is free.
template <bool Transposed>
__device__ __forceinline__ void load_operands(const Launch& launch, const Block& block, Shared& shared) {
  load_halo(launch, block, shared, 0);
  for (int tile = block.split, count = 0; tile < launch.tiles.per_sample; tile += launch.splits) {
    for (int chunk = 0; chunk < launch.chunks; ++chunk, ++count) {
      load_weights<Transposed>(launch, shared, 0, chunk * kChunk, block.first_channel);
      load_halo(launch, block, shared, count + 1);
      load_weights<Transposed>(launch, shared, 1, chunk * kChunk, block.first_channel + kChunk);
    }
  }
}

__device__ __forceinline__ bool holds(const Map& map, int row, int column) {
  return unsigned(row) < unsigned(map.height) && unsigned(column) < unsigned(map.width);
}

// The padding stays 0. A helper keeps to one vector of channels, and has several pixels in flight.
template <class T>
__device__ __forceinline__ void activate_halo(SwizzledTile<Tiles::kHaloPixels>& halo, const VectorNorm& norm,
                                              const Map& in, Corner corner, int helper) {
  constexpr int kVectors = kChunk / kVectorChannels, kStride = kHelpers / kVectors, kInFlight = 3;
  for (int first = helper / kVectors; first < Tiles::kHaloPixels; first += kInFlight * kStride) {
    Array<Channels<T>, kInFlight> x;
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      x[i] = {halo.vector(min(first + i * kStride, Tiles::kHaloPixels - 1), helper % kVectors)};
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const int pixel = first + i * kStride;
      uint4 activated;
      Channels<T>::store(&activated, 0, norm(x[i]));
      const bool exists = pixel < Tiles::kHaloPixels &&
                          holds(in, corner.row - 1 + pixel / kHaloColumns, corner.column - 1 + pixel % kHaloColumns);
      store_shared(&halo.vector(pixel, helper % kVectors), activated, exists);
    }
  }
}

template <class T>
__device__ __forceinline__ void activate_halos(const Launch& launch, const Block& block, Shared& shared, int helper) {
  const Map& in = launch.problem.in;
  int count = 0;
  for (int tile = block.split; tile < launch.tiles.per_sample; tile += launch.splits) {
    for (int chunk = 0; chunk < launch.chunks; ++chunk, ++count) {
      const VectorNorm norm(in, block.sample, chunk * kChunk + helper * kVectorChannels % kChunk);
      shared.halo_landed[count % kHalos].wait(count / kHalos);
      activate_halo<T>(shared.halos[count % kHalos], norm, in, launch.tiles.corner(block.sample, tile), helper);
      fence_for_async_reads();
      shared.halo_ready[count % kHalos].arrive_for_warp();
    }
  }
}

// From x to `activated` in global memory, for the block's own pixels and channels. Nothing waits for it.
template <class T>
__device__ __forceinline__ void write_activated(const Launch& launch, const Block& block, int helper) {
  constexpr int kVectors = kBlockChannels / kVectorChannels, kStride = kHelpers / kVectors, kInFlight = 4;
  const Map& x = launch.problem.x;
  const int channel = block.first_channel + helper % kVectors * kVectorChannels;
  if (channel >= x.channels) return;
  const VectorNorm norm(x, block.sample, channel);
  for (int tile = block.split; tile < launch.tiles.per_sample; tile += launch.splits) {
    const Corner corner = launch.tiles.corner(block.sample, tile);
    const auto locate = [&](int pixel) {
      const int row = corner.row + pixel / kTileColumns, column = corner.column + pixel % kTileColumns;
      return pixel < Tiles::kPixels && holds(x, row, column) ? x.offset(block.sample, row, column) + channel : -1;
    };
    for (int first = helper / kVectors; first < Tiles::kPixels; first += kInFlight * kStride) {
      Array<Channels<T>, kInFlight> values{};
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        if (const int64_t at = locate(first + i * kStride); at >= 0) values[i] = Channels<T>::load(x.data, at);
      }
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const auto activated = norm(values[i]);
        if (const int64_t at = locate(first + i * kStride); at >= 0) {
          Channels<T>::store(launch.problem.activated.data, at, activated);
        }
      }
    }
  }
}

// One chunk of input channels: nine taps of four steps. The other warpgroup may start once the last is under way.
template <class T, bool Transposed>
__device__ __forceinline__ void take_turn(WarpgroupSums<Tiles::kPixels>& sums, Shared& shared, int slot,
                                          int warpgroup) {
  const SharedMatrix halo = SharedMatrix::at(&shared.halos[slot], kHaloRowBytes);
  const SharedMatrix weights = SharedMatrix::at(shared.weights, kSwizzleBytes);
  constexpr int kAlong = kStepTerms * sizeof(T), kWeightStep = Transposed ? kStepTerms * kRowBytes : kAlong;
  sync_named(kTurnBarrier + warpgroup, kWarpgroups * kWarpgroupThreads);
#pragma unroll
  for (int tap = 0; tap < kTaps; ++tap) {
    shared.weight_landed[tap].wait(warpgroup);
    sums.open_group();
#pragma unroll
    for (int step = 0; step < kChunk / kStepTerms; ++step) {
      sums.template add<T, Transposed, false>(weights + (tap * SwizzledTile<kChunk>::kBytes + step * kWeightStep),
                                              halo + (tap / 3 * kHaloRowBytes + tap % 3 * kRowBytes + step * kAlong));
    }
    sums.close_group();
    if (tap == kTaps - 1) arrive_named(kTurnBarrier + 1 - warpgroup, kWarpgroups * kWarpgroupThreads);
    if (tap > 0) {
      sums.wait_for_all_but_last_group();
      shared.weight_free[tap - 1].arrive_for_warp();
    }
  }
  sums.wait();
  shared.weight_free[kTaps - 1].arrive_for_warp();
}

// A warp reads and overwrites its own 16 channels of `output`, two rows of the tile at a time.
template <class Epilogue>
__device__ __forceinline__ void finish_tile(const WarpgroupSums<Tiles::kPixels>& sums, Epilogue (&epilogues)[2],
                                            SwizzledTile<Tiles::kPixels>& output, bool reads, bool is_first, int rows,
                                            int columns, float2 (&totals)[2]) {
  const int lane = threadIdx.x % kWarpLanes, warp = threadIdx.x / kWarpLanes % kWarpgroupWarps;
  uint4* own = &output.vector(lane / 16 * kTileColumns + lane % 8, 2 * warp + lane / 8 % 2);
  const int left_rows = 2 * (lane % 4) < columns ? rows : 0, right_rows = 2 * (lane % 4) + 1 < columns ? rows : 0;
  float2 of_tile[2] = {};
#pragma unroll
  for (int first_row = 0; first_row < kTileRows; first_row += 2, own += 2 * kTileRowBytes / sizeof(uint4)) {
    Operand parts = reads ? load_matrices<true>(own) : Operand{};
#pragma unroll
    for (int part = 0; part < 4; ++part) {
      const int row = first_row + part / 2, half = part % 2;
      const float2 pair{sums.at[row][2 * half], sums.at[row][2 * half + 1]};
      if (row == 0 && is_first) epilogues[half].choose_pivot(pair.x, parts[part]);
      parts[part] = epilogues[half](pair, parts[part], {row < left_rows, row < right_rows}, of_tile[half]);
    }
    store_matrices_transposed(own, parts);
  }
#pragma unroll
  for (int half = 0; half < 2; ++half) totals[half].x += of_tile[half].x, totals[half].y += of_tile[half].y;
}

template <class Epilogue, bool Transposed>
__device__ __forceinline__ void multiply(const Launch& launch, const Block& block, Shared& shared, int warpgroup) {
  const Convolution& p = launch.problem;
  const int thread = threadIdx.x % kWarpgroupThreads, first_channel = block.first_channel + warpgroup * kChunk;
  const int channel = first_channel + thread / kWarpLanes * 16 + thread % kWarpLanes / 4;  // and the one 8 further on
  const bool reads = Epilogue::kIsBackward || Epilogue::reads(p).data;
  Barrier* halo_ready = p.in.coefficients ? shared.halo_ready : shared.halo_landed;
  Epilogue epilogues[] = {{p, block.sample, channel}, {p, block.sample, channel + 8}};
  auto& output = shared.outputs[warpgroup];
  float2 totals[2] = {};
  int halos = 0, tiles = 0, pixels = 0;

  if (warpgroup == 1) arrive_named(kTurnBarrier, kWarpgroups * kWarpgroupThreads);
  for (int tile = block.split; tile < launch.tiles.per_sample; tile += launch.splits, ++tiles) {
    const Corner corner = launch.tiles.corner(block.sample, tile);
    WarpgroupSums<Tiles::kPixels> sums{};
    sums.pin();
    for (int chunk = 0; chunk < launch.chunks; ++chunk, ++halos) {
      halo_ready[halos % kHalos].wait(halos / kHalos);
      take_turn<typename Epilogue::Type, Transposed>(sums, shared, halos % kHalos, warpgroup);
      if (chunk == 0 && thread == 0) {
        wait_for_stored_tiles();
        shared.output_ready[warpgroup].arrive_expecting(reads ? output.kBytes : 0);
        if (reads) load_box(&output, launch.read, corner.box(first_channel), shared.output_ready[warpgroup]);
      }
      __syncwarp();
    }
    const int rows = min(int(p.out.height) - corner.row, kTileRows);
    const int columns = min(int(p.out.width) - corner.column, kTileColumns);
    pixels += rows * columns;
    shared.output_ready[warpgroup].wait(tiles);
    finish_tile(sums, epilogues, output, reads, tiles == 0, rows, columns, totals);
    fence_for_async_reads();
    sync_named(kOutputBarrier + warpgroup, kWarpgroupThreads);
    if (thread == 0) store_box(&output, launch.out, corner.box(first_channel));
  }
  if (warpgroup == 0) sync_named(kTurnBarrier, kWarpgroups * kWarpgroupThreads);  // the last turn's hand-over

#pragma unroll
  for (int half = 0; half < 2; ++half) {
    float2 total = totals[half];
    for (int mask = 1; mask < 4; mask *= 2)
      total.x += shuffle_xor(total.x, mask), total.y += shuffle_xor(total.y, mask);
    if (launch.partials && thread % 4 == 0 && channel + 8 * half < p.out.channels) {
      const int64_t at = (block.sample * p.out.channels + channel + 8 * half) * launch.splits + block.split;
      launch.partials[at] = {epilogues[half].pivot, float(pixels), total.x, total.y};
    }
  }
  if (thread == 0) wait_for_stored_tiles();
}

template <class Epilogue, bool Transposed>
__global__ void __launch_bounds__(kThreads, 1)
    convolve_kernel(int64_t first_block, const __grid_constant__ Launch launch) {
  using T = typename Epilogue::Type;
  Shared& shared = swizzled_shared<Shared>();
  const Block block(launch, int(first_block + blockIdx.x));
  if (threadIdx.x == 0) {
    for (Barrier& barrier : shared.halo_landed) barrier.start(1);
    for (Barrier& barrier : shared.halo_ready) barrier.start(kHelperWarps);
    for (Barrier& barrier : shared.weight_landed) barrier.start(1);
    for (Barrier& barrier : shared.weight_free) barrier.start(kWarpgroupWarps);
    for (Barrier& barrier : shared.output_ready) barrier.start(1);
    fence_for_async_reads();
  }
  __syncthreads();

  const int warpgroup = first_lanes(int(threadIdx.x) / kWarpgroupThreads, kWarpLanes) - 1;
  if (warpgroup < 0) {
    shrink_registers<kLoaderRegisters>();
    const int helper = int(threadIdx.x) - kWarpLanes;
    if (threadIdx.x == 0) {
      load_operands<Transposed>(launch, block, shared);
    } else if (helper >= 0) {
      if constexpr (Epilogue::kIsBackward) {
        if (launch.problem.activated.data) write_activated<T>(launch, block, helper);
      } else if constexpr (!Transposed) {
        if (launch.problem.in.coefficients) activate_halos<T>(launch, block, shared, helper);
      }
    }
  } else {
    grow_registers<kWarpgroupRegisters>();
    multiply<Epilogue, Transposed>(launch, block, shared, warpgroup);
  }
}

template <class Epilogue, bool Transposed>
void run(const Convolution& p, const Launcher& launcher, const Allocate& allocate) {
  const Tiles tiles(p.out);
  const int64_t channel_blocks = ceil_div(p.out.channels, kBlockChannels), jobs = p.out.samples * channel_blocks;
  const int splits = best_splits(jobs, tiles.per_sample, kOverheadTiles, launcher.device_info().multiprocessors);
  const int64_t rows = p.out.samples * p.out.channels, partial_floats = rows * splits * sizeof(Partial) / sizeof(float);
  const auto [inner, outer] =
      Transposed ? std::pair(p.out.channels, p.in.channels) : std::pair(p.in.channels, p.out.channels);
  const Launch launch{Tiles::boxes(p.in, 1),
                      describe_boxes(p.weight.data, {inner, kTaps, outer, 1}, {kChunk, 1, kChunk, 1}),
                      Tiles::boxes(p.out, 0),
                      Epilogue::reads(p).data ? Tiles::boxes(Epilogue::reads(p), 0) : CUtensorMap{},
                      p,
                      tiles,
                      int(ceil_div(p.in.channels, kChunk)),
                      int(channel_blocks),
                      splits,
                      p.statistics ? reinterpret_cast<Partial*>(allocate(partial_floats)) : nullptr};
  launcher.launch("convolving", convolve_kernel<Epilogue, Transposed>,
                  {jobs * splits, kThreads, 1, sizeof(Shared) + kSwizzleBytes}, launch);
  if (p.statistics) {
    launcher.launch("merging a conv's statistics", statistics_finalize<Epilogue>,
                    {rows / kWarpgroupWarps, kWarpgroupThreads}, p, launch.partials, splits);
  }
}

}  // namespace maps

void convolve(const Convolution& p, const Queue& queue, const Allocate& allocate) {
  const Launcher launcher(queue);
  bind_context(queue);
  with_16_bit_type(p.dtype, [&](auto type) {
    using T = decltype(type);
    if (p.x.data) return run<NormGradientEpilogue<T>, true>(p, launcher, allocate);
    if (p.reverses_taps) return run<ForwardEpilogue<T>, true>(p, launcher, allocate);
    run<ForwardEpilogue<T>, false>(p, launcher, allocate);
  });
}

}  // namespace mmvto::conv::cuda
