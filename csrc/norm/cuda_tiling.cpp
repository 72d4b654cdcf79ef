#include "norm/cuda_tiling.h"

#include <algorithm>
#include <numeric>
#include <optional>

#include "arithmetic.h"
#include "norm/cuda.h"

namespace mmvto::norm::cuda {
namespace {

// Iterations of one thread. Starting points, not yet tuned on a GPU.
constexpr int64_t kLeastIterations = 4;        // a shorter split costs more to merge than to read
constexpr int64_t kMostIterations = 128;       // bounds the length of an fp32 sum
constexpr int64_t kMostOnChipIterations = 16;  // 64 KB of each map a block, for the second sweep to find in cache

constexpr int kSectorBytes = 32, kLineBytes = 128;

int element_bytes(const Shape& shape) {
  return with_type(shape.dtype, [](auto type) { return int(sizeof type); });
}

bool has_whole_vectors(const Shape& shape) {
  return (shape.channels_last ? shape.channels : shape.pixels) * element_bytes(shape) % kVectorBytes == 0;
}

class Tiler {
 public:
  Tiler(const Shape& shape, const gpu::DeviceInfo& device_info, bool wide)
      : shape_(shape),
        device_info_(device_info),
        wide_(wide),
        wave_(device_info.multiprocessors * kBlocksPerMultiprocessor) {
    const int width = wide ? kVectorBytes / element_bytes(shape) : 1;
    column_channels_ = shape.channels_last ? width : 1;
    vectors_ = shape.channels_last ? shape.pixels : shape.pixels / width;
  }

  Tiling best() const { return on_chip().value_or(streaming()); }

 private:
  // The narrowest tile of whole groups, for the most blocks, if one cluster can hold all its pixels.
  std::optional<Tiling> on_chip() const {
    int64_t tile = std::lcm(shape_.group_size(), column_channels_);
    if (shape_.channels_last && tile < shape_.channels && tile * element_bytes(shape_) < kSectorBytes) tile *= 2;
    const auto fits = [&](int64_t channels) {
      return channels <= kMostTileChannels &&
             iterations(channels) <= kMostOnChipIterations * device_info_.most_cluster_blocks;
    };
    if (!wide_ || !fits(tile)) return std::nullopt;
    // Wider tiles read longer runs, and are free once there are blocks to spare.
    while (tile < shape_.channels && fits(2 * tile) && (half_idle(tile) || strips(2 * tile) >= wave_)) tile *= 2;

    int64_t splits = 1;
    const auto too_long = [&] { return iterations(tile) > splits * kMostOnChipIterations; };
    const auto too_few = [&] {
      return 2 * splits * strips(tile) <= wave_ && iterations(tile) >= 2 * splits * kLeastIterations;
    };
    while (splits < device_info_.most_cluster_blocks && (too_long() || too_few())) splits *= 2;
    return split(true, tile, splits);
  }

  // Whole waves of equal blocks, and as few waves as the length of a sum allows: no tail, and few sums to merge.
  Tiling streaming() const {
    int64_t tile = 1;
    if (shape_.channels_last) {
      const int64_t divisor = std::gcd(shape_.channels, kMostTileChannels);  // leaves no column idle
      tile = divisor * element_bytes(shape_) >= kLineBytes ? divisor : columns_for(shape_.channels);
    }
    while (tile < shape_.channels && 2 * tile <= kMostTileChannels && half_idle(tile)) tile *= 2;

    const int64_t waves = ceil_div(strips(tile) * ceil_div(iterations(tile), kMostIterations), wave_);
    return split(false, tile, std::min(waves * wave_ / strips(tile), ceil_div(iterations(tile), kLeastIterations)));
  }

  Tiling split(bool on_chip, int64_t tile, int64_t splits) const {
    const int64_t split_vectors = ceil_div(iterations(tile), splits) * rows(tile);
    splits =
        on_chip ? splits : ceil_div(vectors_, split_vectors);  // a cluster keeps its size, even if a split is empty
    return {wide_,
            on_chip,
            int(tile),
            columns(tile),
            ceil_div(shape_.channels, tile),
            splits,
            split_vectors,
            strips(tile) * splits};
  }

  int columns(int64_t tile) const { return columns_for(tile / column_channels_); }
  int rows(int64_t tile) const { return kThreads / columns(tile); }
  bool half_idle(int64_t tile) const { return rows(tile) >= 2 * vectors_; }
  // A strip is a tile before it is split: all the pixels of its channels.
  int64_t strips(int64_t tile) const { return shape_.samples * ceil_div(shape_.channels, tile); }
  int64_t iterations(int64_t tile) const { return ceil_div(vectors_, rows(tile)); }

  Shape shape_;
  gpu::DeviceInfo device_info_;
  bool wide_;
  int64_t wave_;  // the blocks that the GPU runs at once
  int64_t column_channels_, vectors_;
};

}  // namespace

Tiling choose_tiling(const Shape& shape, const gpu::DeviceInfo& device_info, std::initializer_list<const void*> maps) {
  const auto aligned = [](const void* map) { return reinterpret_cast<uintptr_t>(map) % kVectorBytes == 0; };
  return Tiler(shape, device_info, has_whole_vectors(shape) && std::all_of(maps.begin(), maps.end(), aligned)).best();
}

int64_t workspace_bytes(const Shape& shape, int device) {
  const gpu::DeviceInfo device_info = gpu::describe_device(device);
  const auto splits = [&](bool wide) { return Tiler(shape, device_info, wide).best().splits; };
  const int64_t most_splits = std::max(splits(false), splits(has_whole_vectors(shape)));
  return shape.samples * shape.channels * (kMostTermsBytes + most_splits * kMostSumBytes);
}

}  // namespace mmvto::norm::cuda
