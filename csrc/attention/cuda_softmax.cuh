// The online softmax of a warp's rows, in registers and in base 2: one fused multiply-add and one ex2 for each logit.
#pragma once

#include <cmath>

#include "attention/cuda_matmul.cuh"

namespace mmvto::attention::cuda {

// Gives no weight to the columns from `keys` on. A whole tile costs one comparison.
template <int Rows, int Keys>
__device__ __forceinline__ void mask_ragged(Sums<Rows, Keys>& logits, int keys) {
  if (keys >= Keys) return;
  logits.for_each([&](float& logit, int, int j) {
    if (logits.column(j) >= keys) logit = -INFINITY;
  });
}

// A row's weights are 2^(logit + shift). Any shift gives the same quotient, so it need not bring the largest logit so
// far to exactly 0. It moves only when a logit would land above kSlack, which is rare after the first tile; the other
// tiles do without the shuffles for the maximum and the rescaling of the sums.
template <int Rows>
class OnlineSoftmax {
 public:
  __device__ __forceinline__ explicit OnlineSoftmax(float scale_log2) : scale_log2_(scale_log2) {
#pragma unroll
    for (float& shift : shift_.at) shift = INFINITY;
  }

  // Makes the shifts suit a new tile of unscaled logits, and the weighted sums of the earlier tiles suit the shifts.
  template <int Keys, int Width>
  __device__ __forceinline__ void admit(Sums<Rows, Keys>& logits, Sums<Rows, Width>& weighted) {
    PerRow largest;
    logits.for_each([&](float logit, int i, int j) { largest[i] = j == 0 ? logit : fmaxf(largest[i], logit); });
    bool passes = false;
#pragma unroll
    for (int i = 0; i < kOwnRows; ++i) passes |= fmaf(largest[i], scale_log2_, shift_[i]) > kSlack;
    if (gpu::ballot(passes)) move_shifts(largest, weighted);
  }

  // The weights of `Count` keys, from `first` on, of the tile that was last admitted.
  template <class T, int Count, int Keys>
  __device__ __forceinline__ Held<Rows, Count> weigh(Sums<Rows, Keys>& logits, int first) {
    Sums<Rows, Count> weights;
    weights.for_each([&](float& weight, int i, int j) {
      weight = gpu::fast_exp2(fmaf(logits(i, first / 4 + j), scale_log2_, shift_[i]));
      total_[i] += weight;
    });
    return rounded<T>(weights);
  }

  // Adds `zero_keys` keys and values of 0, normalises the sums, and returns each row's natural log-sum-exp. A row with
  // no keys at all gives 0 and −inf.
  template <int Width>
  __device__ __forceinline__ auto finish(Sums<Rows, Width>& weighted, float zero_keys) {
    PerRow share, lse;
#pragma unroll
    for (int i = 0; i < kOwnRows; ++i) {
      float total = over_row(total_[i], [](float a, float b) { return a + b; });
      const float shift = zero_keys > 0 || total == 0 ? fminf(shift_[i], 0) : shift_[i];
      const float decay = gpu::fast_exp2(shift - shift_[i]);
      // The shift is positive only without zero keys, where an overflow would make 0 · inf.
      total = total * decay + zero_keys * gpu::fast_exp2(fminf(shift, 0));
      share[i] = total == 0 ? 0 : decay * gpu::fast_reciprocal(total);
      lse[i] = (log2f(total) - shift) * kLn2;
    }
    weighted.for_each([&](float& sum, int i, int) { sum *= share[i]; });
    return lse;
  }

 private:
  static constexpr int kOwnRows = Rows / 8;
  static constexpr float kSlack = 8;  // weights stay within 256, far below fp16's 65,504
  using PerRow = gpu::Array<float, kOwnRows>;

  // Combines the values of the four lanes that share a row.
  template <class Combine>
  static __device__ __forceinline__ float over_row(float value, Combine combine) {
    value = combine(value, gpu::shuffle_xor(value, 1));
    return combine(value, gpu::shuffle_xor(value, 2));
  }

  template <int Width>
  __device__ __forceinline__ void move_shifts(const PerRow& largest, Sums<Rows, Width>& weighted) {
    PerRow decay;
#pragma unroll
    for (int i = 0; i < kOwnRows; ++i) {
      const float row_largest = over_row(largest[i], [](float a, float b) { return fmaxf(a, b); });
      const float shift = fminf(shift_[i], -row_largest * scale_log2_);
      decay[i] = gpu::fast_exp2(shift - shift_[i]);
      shift_[i] = shift;
      total_[i] *= decay[i];
    }
    weighted.for_each([&](float& sum, int i, int) { sum *= decay[i]; });
  }

  float scale_log2_;
  PerRow shift_, total_ = {};  // the total is of this lane's columns only
};

}  // namespace mmvto::attention::cuda
