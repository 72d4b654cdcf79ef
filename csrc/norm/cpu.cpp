// Cuts a feature map into tiles, spreads them over threads, and does the per-channel maths between sweeps in double.
//
// The forward pass reads x twice and writes y. The backward pass reads x and dy twice and writes dx. The tiles depend
// on the shape alone, and their sums merge in a fixed order, so results repeat bit for bit.
#include "norm/cpu.h"

#include <omp.h>

#include <algorithm>
#include <numeric>
#include <vector>

#include "arithmetic.h"
#include "instruction_set.h"
#include "norm/cpu_sweeps.h"
#include "norm/math.h"

namespace mmvto::norm::cpu {
namespace {

const Sweeps& active_sweeps() { return MMVTO_ACTIVE(sweeps); }

struct Sums {
  double first = 0, second = 0;
};

// Some pixels of one sample: all their channels if the map is channels-last, and one channel if it is contiguous.
struct Tile {
  int64_t split, sample, first_channel;
  Run run;
};

class Tiling {
 public:
  Tiling(const Shape& shape, int threads) : shape_(shape), width_(shape.channels_last ? shape.channels : 1) {
    // A lane's sum must leave the store buffer before its next turn, hence a least period.
    constexpr int64_t kLeastPeriod = 64, kTileElements = 1 << 16, kLeastTilePeriods = 128;
    const int64_t whole_vectors = std::lcm(width_, kWidestVector);
    period_ = whole_vectors * ceil_div(std::min(kLeastPeriod, shape.pixels * width_), whole_vectors);
    tile_pixels_ = std::max(kTileElements / period_, kLeastTilePeriods) * (period_ / width_);
    splits_ = ceil_div(shape.pixels, tile_pixels_);
    threads_ = int(std::clamp<int64_t>(shape.samples * shape.channels * shape.pixels / kTileElements, 1, threads));
  }

  // Calls body(tile, lanes) for every tile.
  template <class Body>
  void for_each_tile(Body body) const {
    const int64_t strips = shape_.channels / width_, tiles = shape_.samples * strips * splits_;
    // Allocated out here, where an exception can reach Python. Each thread's part starts on its own cache line.
    const int64_t stride = period_ + kWidestVector;
    std::vector<float> floats(threads_ * 8 * stride + kWidestVector);
    std::vector<double> doubles(threads_ * 2 * stride);
    float* aligned = floats.data() + (-reinterpret_cast<uintptr_t>(floats.data()) % 64) / sizeof(float);
#pragma omp parallel num_threads(threads_)
    {
      const auto f = [&](int i) { return aligned + (omp_get_thread_num() * 8 + i) * stride; };
      const auto d = [&](int i) { return doubles.data() + (omp_get_thread_num() * 2 + i) * stride; };
      const Lanes lanes{f(0), f(1), f(2), f(3), f(4), f(5), f(6), f(7), d(0), d(1)};
#pragma omp for schedule(static)
      for (int64_t index = 0; index < tiles; ++index) {
        const int64_t strip = index / splits_, split = index % splits_, pixel = split * tile_pixels_;
        const int64_t pixels = std::min(tile_pixels_, shape_.pixels - pixel);
        const Run run{(strip * shape_.pixels + pixel) * width_, pixels * width_, period_};
        body(Tile{split, strip / strips, strip % strips, run}, lanes);
      }
    }
  }

  // Runs a reducing sweep on every tile, and returns each (sample, channel)'s two sums.
  template <class Body>
  std::vector<Sums> reduce(Body body) const {
    const int64_t entries = shape_.samples * shape_.channels;
    std::vector<Sums> sums(splits_ * entries);
    for_each_tile([&](const Tile& tile, const Lanes& lanes) {
      std::fill_n(lanes.first_sum, period_, 0);
      std::fill_n(lanes.second_sum, period_, 0);
      body(tile, lanes);
      Sums* row = &sums[tile.split * entries + tile.sample * shape_.channels + tile.first_channel];
      for (int64_t channel = 0; channel < width_; ++channel) {
        Sums total;
        for (int64_t lane = channel; lane < period_; lane += width_) {
          total.first += lanes.first_sum[lane], total.second += lanes.second_sum[lane];
        }
        row[channel] = total;
      }
    });
    for (int64_t split = 1; split < splits_; ++split) {
      for (int64_t i = 0; i < entries; ++i) {
        sums[i].first += sums[split * entries + i].first, sums[i].second += sums[split * entries + i].second;
      }
    }
    sums.resize(entries);
    return sums;
  }

  // Repeats the tile's part of [N, C] values over the lanes.
  void spread(const float* values, const Tile& tile, float* lanes) const {
    const float* row = values + tile.sample * shape_.channels + tile.first_channel;
    if (width_ == 1) return void(std::fill_n(lanes, period_, *row));
    for (int64_t lane = 0; lane < period_; lane += width_) std::copy_n(row, width_, lanes + lane);
  }

  void spread_coefficients(const float* coefficients, const Tile& tile, const Lanes& lanes) const {
    spread(coefficients + statistic_index(shape_, kCenter, 0, 0), tile, lanes.center);
    spread(coefficients + statistic_index(shape_, kGain, 0, 0), tile, lanes.gain);
    spread(coefficients + statistic_index(shape_, kOffset, 0, 0), tile, lanes.offset);
  }

  // Calls body(sample, first_channel, last_channel) for every group.
  template <class Body>
  void for_each_group(Body body) const {
    constexpr int64_t kChannelsWorthAThread = 4096;
    const int64_t size = shape_.group_size();
#pragma omp parallel for num_threads(threads_) if (shape_.samples * shape_.channels > kChannelsWorthAThread)
    for (int64_t index = 0; index < shape_.samples * shape_.groups; ++index) {
      const int64_t first = index % shape_.groups * size;
      body(index / shape_.groups, first, first + size);
    }
  }

 private:
  Shape shape_;
  int64_t width_;  // channels in a tile
  int64_t period_, tile_pixels_, splits_;
  int threads_;
};

// Double has the digits to take the squared mean from the mean square of any fp32 data.
Moments<double> channel_moments(const Sums& sums, int64_t pixels) {
  const double mean = sums.first / pixels, variance = sums.second / pixels - mean * mean;
  return {1, mean, variance < 0 ? 0 : variance};
}

}  // namespace

void forward(const Forward& p, int threads) {
  const Sweeps& sweeps = active_sweeps();
  const Shape& shape = p.shape;
  const Tiling tiling(shape, threads);
  std::vector<Sums> sums;
  if (!p.moments)
    sums = tiling.reduce([&](const Tile& tile, const Lanes& lanes) { sweeps.moments(p, tile.run, lanes); });

  tiling.for_each_group([&](int64_t sample, int64_t first, int64_t last) {
    const auto moments_of = [&](int64_t channel) -> Moments<double> {
      if (!p.moments) return channel_moments(sums[sample * shape.channels + channel], shape.pixels);
      const auto given = [&](int row) { return p.moments[statistic_index(shape, row, sample, channel)]; };
      return {1, given(kMean), given(kVariance)};
    };
    Moments<double> group;
    for (int64_t channel = first; channel < last; ++channel) {
      const auto own = moments_of(channel);
      group.merge(channel_share(p, sample, channel, own.mean, own.variance()));
    }
    for (int64_t channel = first; channel < last; ++channel) {
      store_coefficients(p, sample, channel, fold(p, sample, channel, moments_of(channel).mean, group));
    }
  });

  if (!p.y) return;
  tiling.for_each_tile([&](const Tile& tile, const Lanes& lanes) {
    tiling.spread_coefficients(p.coefficients, tile, lanes);
    sweeps.normalize(p, tile.run, lanes);
  });
}

void backward(const Backward& p, int threads) {
  const Sweeps& sweeps = active_sweeps();
  const Shape& shape = p.shape;
  const Tiling tiling(shape, threads);
  std::vector<Sums> sums;
  if (!p.sums) {
    sums = tiling.reduce([&](const Tile& tile, const Lanes& lanes) {
      tiling.spread_coefficients(p.coefficients, tile, lanes);
      sweeps.gradient_sums(p, tile.run, lanes);
    });
  }
  std::vector<float> slopes(shape.samples * shape.channels), intercepts(slopes.size());
  tiling.for_each_group([&](int64_t sample, int64_t first, int64_t last) {
    const int64_t row = sample * shape.channels;
    const auto sums_of = [&](int64_t channel) {
      if (p.sums) return GradientSums<double>{p.sums[2 * row + channel], p.sums[2 * row + shape.channels + channel]};
      return GradientSums<double>{sums[row + channel].first, sums[row + channel].second};
    };
    Correction<double> group;
    for (int64_t channel = first; channel < last; ++channel) {
      group.add(correction_share(shape, load_coefficients(p, sample, channel), sums_of(channel)));
    }
    for (int64_t channel = first; channel < last; ++channel) {
      store_parameter_gradients(p, sample, channel, load_coefficients(p, sample, channel), sums_of(channel), group);
      slopes[row + channel] = float(group.slope), intercepts[row + channel] = float(group.intercept);
    }
  });

  if (!p.grad_x) return;
  tiling.for_each_tile([&](const Tile& tile, const Lanes& lanes) {
    tiling.spread_coefficients(p.coefficients, tile, lanes);
    tiling.spread(slopes.data(), tile, lanes.slope);
    tiling.spread(intercepts.data(), tile, lanes.intercept);
    sweeps.input_gradient(p, tile.run, lanes);
  });
}

void add(const Add& p, int threads) {
  const Sweeps& sweeps = active_sweeps();
  const Shape& shape = p.shape;
  const Tiling tiling(shape, threads);
  const int64_t entries = shape.samples * shape.channels;
  std::vector<float> bias(entries);
  for (int64_t i = 0; i < entries; ++i) bias[i] = p.bias.get(i / shape.channels, i % shape.channels, 0);

  const std::vector<Sums> sums = tiling.reduce([&](const Tile& tile, const Lanes& lanes) {
    tiling.spread(bias.data(), tile, lanes.offset);
    sweeps.add(p, tile.run, lanes);
  });
  for (int64_t i = 0; i < entries; ++i) {
    const auto own = channel_moments(sums[i], shape.pixels);
    p.moments[kMean * entries + i] = float(own.mean), p.moments[kVariance * entries + i] = float(own.variance());
  }
}

}  // namespace mmvto::norm::cpu
