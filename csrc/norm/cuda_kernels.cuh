// The kernels of film_group_norm. The forward and the backward pass have one form, which a `Pass` fills in:
//
//   reduce   sweep the map for a Sum over each channel's pixels
//   share    what a channel's Sum adds to its Group
//   finish   from both, the channel's small results and the Terms that the second sweep needs
//   apply    sweep the map again, and write the large result
//
// `reduces` and `applies` say whether a call needs each sweep.
//
// A large map takes three launches, and the kernel boundaries are the only waits between blocks. A map whose groups
// fit on chip takes one, in which a cluster of blocks exchanges its sums through shared memory.
#pragma once

#include "cuda/launch.cuh"
#include "norm/cuda_tile.cuh"

namespace mmvto::norm::cuda {

#define MMVTO_NORM_KERNEL __global__ void __launch_bounds__(kThreads, kBlocksPerMultiprocessor)

template <class Pass>
struct Workspace {
  static_assert(sizeof(typename Pass::Terms) <= kMostTermsBytes && sizeof(typename Pass::Sum) <= kMostSumBytes);

  typename Pass::Terms* terms;  // [N, C]
  typename Pass::Sum* sums;     // [N, splits, C]

  Workspace(void* bytes, const Shape& shape)
      : terms(static_cast<typename Pass::Terms*>(bytes)),
        sums(reinterpret_cast<typename Pass::Sum*>(terms + shape.samples * shape.channels)) {}
};

// One block owns one tile, and writes one Sum for each of its channels.
template <class Pass, class T, int Width>
MMVTO_NORM_KERNEL reduce_kernel(int64_t first_block, typename Pass::Problem p, Tiling tiling,
                                Workspace<Pass> workspace) {
  const Tile<Width> tile(p.shape, tiling, first_block + blockIdx.x);
  const auto sum = tile.merge_threads(Pass::template reduce<gpu::Vector<T, Width>>(p, tile));
  const int64_t row = (tile.sample * tiling.splits + tile.split) * p.shape.channels;
  if (int(threadIdx.x) < tile.channels) workspace.sums[row + tile.first_channel + threadIdx.x] = sum;
}

// One block owns one group of one sample. Its rows of threads share the splits, and its columns the channels.
template <class Pass>
MMVTO_NORM_KERNEL finalize_kernel(int64_t first_block, typename Pass::Problem p, Tiling tiling,
                                  Workspace<Pass> workspace) {
  using Sum = typename Pass::Sum;
  using Group = typename Pass::Group;
  const int64_t block = first_block + blockIdx.x, sample = block / p.shape.groups, size = p.shape.group_size();
  const int64_t begin = (block - sample * p.shape.groups) * size, end = begin + size;
  const int thread = threadIdx.x, columns = columns_for(size);
  const Seat seat(columns, true);
  Sum* const sums = workspace.sums + sample * tiling.splits * p.shape.channels;

  Group group;
  for (int64_t first = begin; first < end; first += columns) {
    const int channels = int(min(end - first, int64_t{columns}));
    const int iterations = Pass::reduces(p) && seat.column < channels ? seat.iterations(int(tiling.splits)) : 0;
    const Walk splits{seat.row * p.shape.channels + first + seat.column, seat.rows * p.shape.channels, iterations};
    const Sum part = merge_along(splits, [&](int64_t at) { return sums[at]; });
    const Sum sum = merge_rows(Array<Sum, 1>{part}, seat, channels);
    if (thread < channels) {
      sums[first + thread] = sum;  // in the first split's place, until the group is known
      merge(group, Pass::share(p, sample, first + thread, sum));
    }
    __syncthreads();
  }

  group = merge_rows(Array<Group, 1>{group}, Seat(1, true), 1);
  if (thread == 0) gpu::shared<Group>() = group;
  __syncthreads();
  for (int64_t channel = begin + thread; channel < end; channel += kThreads) {
    workspace.terms[sample * p.shape.channels + channel] =
        Pass::finish(p, sample, channel, sums[channel], gpu::shared<Group>(), true);
  }
}

// One block owns one tile. Blocks take the tiles in reverse, and walk them in reverse, so the map is read in the
// opposite order to reduce_kernel's: what that read last, and L2 still holds, comes first.
template <class Pass, class T, int Width>
MMVTO_NORM_KERNEL apply_kernel(int64_t first_block, typename Pass::Problem p, Tiling tiling,
                               Workspace<Pass> workspace) {
  const Tile<Width> tile(p.shape, tiling, tiling.blocks - 1 - (first_block + blockIdx.x));
  const auto* terms = workspace.terms + tile.sample * p.shape.channels + tile.first_channel;
  Pass::template apply<gpu::Vector<T, Width>>(p, tile.walk.backwards(),
                                              tile.for_elements([&](int c) { return terms[c]; }));
}

template <class Pass>
struct Exchange {
  Array<typename Pass::Sum, kMostTileChannels> sums;  // of this block's split; the whole cluster reads them
  Array<typename Pass::Group, kMostTileChannels> shares, groups;
  Array<typename Pass::Terms, kMostTileChannels> terms;
};

// One cluster owns some whole groups of one sample, and each of its blocks one split of their pixels. Every block
// merges all the splits, in the same order, so all get the same Terms and none waits for a broadcast.
template <class Pass, class T, int Width>
MMVTO_NORM_KERNEL on_chip_kernel(int64_t first_block, typename Pass::Problem p, Tiling tiling) {
  using Vector = gpu::Vector<T, Width>;
  const Tile<Width> tile(p.shape, tiling, first_block + blockIdx.x);
  auto& exchange = gpu::shared<Exchange<Pass>>();
  const int thread = threadIdx.x, lane = thread % kWarpLanes, size = int(p.shape.group_size());
  const bool has_channel = thread < tile.channels;
  const int64_t channel = tile.first_channel + thread;

  typename Pass::Sum sum;
  if (Pass::reduces(p)) {
    const auto part = tile.merge_threads(Pass::template reduce<Vector>(p, tile));
    if (has_channel) exchange.sums[thread] = part;
    gpu::sync_cluster();
    const Walk ranks{0, 1, has_channel ? int(tiling.splits) : 0};
    sum = merge_along(ranks, [&](int64_t rank) { return gpu::shared_of<Exchange<Pass>>(int(rank)).sums[thread]; });
  }
  if (has_channel) exchange.shares[thread] = Pass::share(p, tile.sample, channel, sum);
  gpu::sync_cluster();  // also keeps every block alive until its sums have been read

  // One warp merges each group.
  for (int index = thread / kWarpLanes; index * size < tile.channels; index += kWarps) {
    Array<typename Pass::Group, 1> group;
#pragma unroll 1
    for (int member = lane; member < size; member += kWarpLanes) {
      merge(group[0], exchange.shares[index * size + member]);
    }
    merge_lanes(group, min(columns_for(size), kWarpLanes), 1);
    if (lane == 0) exchange.groups[index] = group[0];
  }
  __syncthreads();

  if (has_channel) {
    exchange.terms[thread] =
        Pass::finish(p, tile.sample, channel, sum, exchange.groups[thread / size], tile.split == 0);
  }
  if (!Pass::applies(p)) return;
  __syncthreads();
  Pass::template apply<Vector>(p, tile.walk.backwards(), tile.for_elements([&](int c) { return exchange.terms[c]; }));
}

// `maps` are the addresses of every map that the pass reads or writes.
template <class Pass>
void run(const typename Pass::Problem& p, std::initializer_list<const void*> maps, void* bytes,
         const gpu::Queue& queue) {
  const gpu::Launcher launcher(queue);
  const Tiling tiling = choose_tiling(p.shape, launcher.device_info(), maps);
  const Workspace<Pass> workspace(bytes, p.shape);
  const gpu::Grid tiles{tiling.blocks, kThreads, tiling.on_chip ? int(tiling.splits) : 1};
  const gpu::Grid groups{p.shape.samples * p.shape.groups, kThreads};
  const auto launch = [&](auto type) {
    using T = decltype(type);
    constexpr int kWide = kVectorBytes / sizeof(T);
    if (tiling.on_chip)
      return launcher.launch("launching on_chip_kernel", on_chip_kernel<Pass, T, kWide>, tiles, p, tiling);
    const auto reduce = tiling.wide ? reduce_kernel<Pass, T, kWide> : reduce_kernel<Pass, T, 1>;
    const auto apply = tiling.wide ? apply_kernel<Pass, T, kWide> : apply_kernel<Pass, T, 1>;
    if (Pass::reduces(p)) launcher.launch("launching reduce_kernel", reduce, tiles, p, tiling, workspace);
    launcher.launch("launching finalize_kernel", finalize_kernel<Pass>, groups, p, tiling, workspace);
    if (Pass::applies(p)) launcher.launch("launching apply_kernel", apply, tiles, p, tiling, workspace);
  };
  with_type(p.shape.dtype, launch);
}

}  // namespace mmvto::norm::cuda
