// The weight gradient of a 3×3 conv on Hopper:
// grad[output, tap, input] = Σ grad_out[pixel, output] · halo[pixel + tap, input].
//
// A block owns 64 × 64 channels at all nine taps, over every `splits`th tile of 16 × 8 pixels. One thread streams the
// tiles through the TMA. Each of three warpgroups has a row of the kernel, whose three taps are one 192-wide operand:
// its 64-channel strips lie one pixel apart. A second kernel adds the splits' fp32 partials in order.
#include "conv/cuda.h"
#include "conv/cuda_tiles.cuh"

namespace mmvto::conv::cuda {
inline namespace weights {

constexpr int kTileRows = 16, kWarpgroups = 3, kStages = 5;
constexpr int kThreads = kWarpgroups * kWarpgroupThreads + kWarpLanes;
constexpr double kOverheadTiles = 4;
// Tensor cores round their sums towards 0, so a long one drifts. This is 65,536 pixels.
constexpr int kLongestSplitTiles = 512;
using Tiles = Tiling<kTileRows>;

struct Shared {
  SwizzledTile<Tiles::kHaloPixels> halos[kStages];
  SwizzledTile<Tiles::kPixels> grads[kStages];
  Barrier landed[kStages], free[kStages];
};

struct Launch {
  CUtensorMap in, grad_out;
  Tiles tiles;
  int tile_count, input_chunks, output_chunks, splits;
  float* partials;  // [splits, outputs, input chunks, taps, 64], with whole chunks of outputs
};

struct Block {
  int input_chunk, output_chunk, split;

  __device__ __forceinline__ Block(const Launch& launch, int index)
      : input_chunk(index % launch.input_chunks),
        output_chunk(index / launch.input_chunks % launch.output_chunks),
        split(index / launch.input_chunks / launch.output_chunks) {}
};

__device__ __forceinline__ void load_tiles(const Launch& launch, const Block& block, Shared& shared) {
  for (int tile = block.split, count = 0; tile < launch.tile_count; tile += launch.splits, ++count) {
    const int stage = count % kStages;
    const Corner corner = launch.tiles.corner(tile / launch.tiles.per_sample, tile % launch.tiles.per_sample);
    shared.free[stage].wait(count / kStages - 1);
    shared.landed[stage].arrive_expecting(shared.halos[stage].kBytes + shared.grads[stage].kBytes);
    load_box(&shared.halos[stage], launch.in, corner.halo_box(block.input_chunk * kChunk), shared.landed[stage]);
    load_box(&shared.grads[stage], launch.grad_out, corner.box(block.output_chunk * kChunk), shared.landed[stage]);
  }
}

template <class T>
__device__ __forceinline__ void multiply(const Launch& launch, const Block& block, Shared& shared, int kernel_row) {
  constexpr int kStepRows = kStepTerms / kTileColumns;
  WarpgroupSums<3 * kChunk> sums{};
  sums.pin();
  for (int tile = block.split, count = 0; tile < launch.tile_count; tile += launch.splits, ++count) {
    const int stage = count % kStages;
    const SharedMatrix grads = SharedMatrix::at(&shared.grads[stage], kTileRowBytes);
    const SharedMatrix halo =
        SharedMatrix::at(&shared.halos[stage], kHaloRowBytes, kRowBytes) + kernel_row * kHaloRowBytes;
    shared.landed[stage].wait(count / kStages);
    sums.open_group();
#pragma unroll
    for (int row = 0; row < kTileRows; row += kStepRows) {
      sums.template add<T, true, true>(grads + row * kTileRowBytes, halo + row * kHaloRowBytes);
    }
    sums.close_group();
    sums.wait_for_all_but_last_group();
    if (count > 0) shared.free[(count - 1) % kStages].arrive_for_warp();
  }
  sums.wait();

  const int lane = threadIdx.x % kWarpLanes, warp = threadIdx.x / kWarpLanes % kWarpgroupWarps;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int64_t row =
        (int64_t{block.split} * launch.output_chunks + block.output_chunk) * kChunk + 16 * warp + 8 * half + lane / 4;
    float* own = launch.partials + ((row * launch.input_chunks + block.input_chunk) * kTaps + 3 * kernel_row) * kChunk;
#pragma unroll
    for (int i = 0; i < 3 * kChunk / 8; ++i) {
      reinterpret_cast<float2*>(own)[4 * i + lane % 4] = {sums.at[i][2 * half], sums.at[i][2 * half + 1]};
    }
  }
}

template <class T>
__global__ void __launch_bounds__(kThreads, 1)
    weight_gradient_kernel(int64_t first_block, const __grid_constant__ Launch launch) {
  Shared& shared = swizzled_shared<Shared>();
  const Block block(launch, int(first_block + blockIdx.x));
  if (threadIdx.x == 0) {
    for (Barrier& barrier : shared.landed) barrier.start(1);
    for (Barrier& barrier : shared.free) barrier.start(kWarpgroups * kWarpgroupWarps);
    fence_for_async_reads();
  }
  __syncthreads();
  const int warpgroup = first_lanes(int(threadIdx.x) / kWarpgroupThreads, kWarpLanes);
  if (warpgroup < kWarpgroups) {
    multiply<T>(launch, block, shared, warpgroup);
  } else if (threadIdx.x % kWarpLanes == 0) {
    load_tiles(launch, block, shared);
  }
}

constexpr int kSliceFloats = kTaps * kChunk, kFinalizeThreads = kSliceFloats / 2;

// A block sums one output's slice of 64 inputs, and turns it in shared memory so that its writes are consecutive.
template <class G>
__global__ void weight_gradient_finalize(int64_t first_block, const WeightGradient p, const float2* partials,
                                         int64_t split_vectors, int splits, int input_chunks) {
  auto& slice = shared<Array<float2, kFinalizeThreads>>();
  const int64_t index = first_block + blockIdx.x;
  float2 total{};
#pragma unroll 16
  for (int split = 0; split < splits; ++split) {
    const float2 part = __ldcs(partials + split * split_vectors + index * kFinalizeThreads + threadIdx.x);
    total.x += part.x, total.y += part.y;
  }
  slice[threadIdx.x] = total;
  __syncthreads();
  G* grad = static_cast<G*>(p.grad.data) + index / input_chunks * p.grad.output_stride;
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const int place = i * kFinalizeThreads + threadIdx.x;
    const int tap = p.grad.channels_last ? place / kChunk : place % kTaps;
    const int within = p.grad.channels_last ? place % kChunk : place / kTaps;
    const int64_t input = index % input_chunks * kChunk + within;
    if (input >= p.in.channels) continue;
    G& element = grad[input * p.grad.input_stride + tap * p.grad.tap_stride];
    const float value = reinterpret_cast<const float*>(&slice)[tap * kChunk + within];
    element = from_float<G>(p.adds ? value + to_float(element) : value);
  }
}

}  // namespace weights

void weight_gradient(const WeightGradient& p, const Queue& queue, const Allocate& allocate) {
  const Launcher launcher(queue);
  bind_context(queue);
  const Tiles tiles(p.in);
  const int input_chunks = int(ceil_div(p.in.channels, kChunk)),
            output_chunks = int(ceil_div(p.grad_out.channels, kChunk));
  const int64_t tile_count = tiles.per_sample * p.in.samples, jobs = int64_t{input_chunks} * output_chunks;
  const int filling = best_splits(jobs, tile_count, kOverheadTiles, launcher.device_info().multiprocessors);
  const int splits = int(filling * ceil_div(ceil_div(tile_count, filling), kLongestSplitTiles));
  const int64_t split_floats = jobs * kChunk * kSliceFloats;
  const Launch launch{Tiles::boxes(p.in, 1),
                      Tiles::boxes(p.grad_out, 0),
                      tiles,
                      int(tile_count),
                      input_chunks,
                      output_chunks,
                      splits,
                      reinterpret_cast<float*>(allocate(splits * split_floats))};
  with_16_bit_type(p.dtype, [&](auto type) {
    launcher.launch("computing a weight's gradient", weight_gradient_kernel<decltype(type)>,
                    {jobs * splits, kThreads, 1, sizeof(Shared) + kSwizzleBytes}, launch);
  });
  with_type(p.grad.dtype, [&](auto type) {
    launcher.launch("summing a weight's gradient", weight_gradient_finalize<decltype(type)>,
                    {p.grad_out.channels * input_chunks, kFinalizeThreads}, p,
                    reinterpret_cast<const float2*>(launch.partials), split_floats / 2, splits, input_chunks);
  });
}

}  // namespace mmvto::conv::cuda
