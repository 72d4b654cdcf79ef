// The forward pass: y = activation((x - center) * gain + offset). math.h derives it, and cuda_kernels.cuh runs it.
//
// The first sweep reads x for each channel's moments, unless they are given. The second reads x and writes y. That is
// three passes over the map, less what the second sweep finds in cache.
#include "norm/cuda.h"
#include "norm/cuda_kernels.cuh"

namespace mmvto::norm::cuda {

struct ForwardPass {
  using Problem = Forward;
  using Sum = CompensatedMoments;
  using Group = CompensatedMoments;
  struct Terms {
    float center, gain, offset;
  };

  static constexpr int kInFlight = 8;  // 64 KB for each multiprocessor; a starting point

  static MMVTO_INLINE bool reduces(const Forward& p) { return !p.moments; }
  static MMVTO_INLINE bool applies(const Forward& p) { return p.y; }

  // Welford's update: it sums deviations from the running mean, so neither a large mean nor an outlier cancels
  // anything.
  template <class Vector>
  static __device__ __forceinline__ auto reduce(const Forward& p, const Tile<Vector::kWidth>& tile) {
    Array<Sum, Vector::kWidth> sums;
    float count = 0;
    const auto load = [&](int64_t at) { return Vector::load(p.x, at); };
    sweep<kInFlight>(tile.walk, load, [&](int64_t, const Vector& x) {
      const float share = 1 / ++count;
#pragma unroll
      for (int i = 0; i < Vector::kWidth; ++i) {
        const float distance = x[i] - sums[i].mean;
        sums[i].mean += distance * share;
        sums[i].deviations += distance * (x[i] - sums[i].mean);
      }
    });
#pragma unroll
    for (Sum& sum : sums.at) sum.count = count;
    return sums;
  }

  static __device__ __forceinline__ Group share(const Forward& p, int64_t sample, int64_t channel, const Sum& swept) {
    const Sum own = given_or(swept, p, sample, channel);
    return {channel_share(p, sample, channel, own.mean, own.variance()), own.remainder};
  }

  static __device__ __forceinline__ Terms finish(const Forward& p, int64_t sample, int64_t channel, const Sum& swept,
                                                 const Group& group, bool stores) {
    const Coefficients c = fold(p, sample, channel, given_or(swept, p, sample, channel).mean, group);
    if (stores) store_coefficients(p, sample, channel, c);
    return {c.center, c.gain, c.offset};
  }

  template <class Vector>
  static __device__ __forceinline__ void apply(const Forward& p, const Walk& walk,
                                               const Array<Terms, Vector::kWidth>& t) {
    const auto load = [&](int64_t at) { return Vector::load_last(p.x, at); };
    sweep<kInFlight>(walk, load, [&](int64_t at, const Vector& x) {
      Array<float, Vector::kWidth> y;
#pragma unroll
      for (int i = 0; i < Vector::kWidth; ++i)
        y[i] = activate_at(x[i] - t[i].center, t[i].gain, t[i].offset, p.silu).value;
      Vector::store(p.y, at, y);
    });
  }

 private:
  static __device__ __forceinline__ Sum given_or(const Sum& swept, const Forward& p, int64_t sample, int64_t channel) {
    if (!p.moments) return swept;
    const auto given = [&](int row) { return p.moments[statistic_index(p.shape, row, sample, channel)]; };
    return {{1, given(kMean), given(kVariance)}};
  }
};

void forward(const Forward& p, void* workspace, const gpu::Queue& queue) {
  run<ForwardPass>(p, {p.x, p.y}, workspace, queue);
}

}  // namespace mmvto::norm::cuda
