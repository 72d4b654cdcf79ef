// The backward pass, from the saved result and log-sum-exp:
//
//   p = exp(scale · q kᵀ − lse)     delta = sum(grad_out · out, D)     ds = p · (grad_out vᵀ − delta)
//   grad_q = scale · ds k           grad_k = scale · dsᵀ q             grad_v = pᵀ grad_out
//
// prepare_kernel works out delta, and key_gradient_kernel does the rest, adding grad_q up in fp32 for round_kernel to
// finish. The order of those additions varies from run to run. The deterministic pass has query_gradient_kernel in
// their place, which computes p and ds a second time.
#include "attention/cuda.h"
#include "attention/cuda_key_gradient.cuh"
#include "attention/cuda_query_gradient.cuh"
#include "cuda/vector.cuh"

namespace mmvto::attention::cuda {

// The two kernels below only move memory. One block owns a padded tile of queries, and one thread a vector of each row
// that it visits.
constexpr int kRowThreads = 512;
using RowPlace = QueryPlace<Workspace::kPadding>;

// Reads out and grad_out, writes the RowTerms, and clears the sums of grad_q. The padding gets weights of 0.
template <class T, int HeadSize>
__global__ void __launch_bounds__(kRowThreads) prepare_kernel(int64_t first_sample, const __grid_constant__ Backward p,
                                                              const __grid_constant__ Workspace workspace) {
  using Vector = gpu::Vector<T, kVector>;
  const RowPlace place(first_sample);
  const Sweep<kRowThreads, HeadSize> sweep;
  constexpr int kPasses = Workspace::kPadding / sweep.kRows;
  const Tokens out = place.of(p.out), grad_out = place.of(p.grad_out);
  const float* lse = p.lse + place.row_in(p.shape);

  gpu::Array<RowTerms, kPasses> terms;
#pragma unroll
  for (int pass = 0; pass < kPasses; ++pass) {
    const int row = min(pass * sweep.kRows + sweep.row, out.count - 1);  // no branch, so the loads go out together
    const Vector a = Vector::load(out.from(row).first, sweep.column);
    const Vector b = Vector::load(grad_out.from(row).first, sweep.column);
    terms[pass] = {lse[row] * kLog2E, 0};
#pragma unroll
    for (unsigned i = 0; i < kVector; ++i) terms[pass].delta += a[i] * b[i];
  }
#pragma unroll
  for (int pass = 0; pass < kPasses; ++pass) {
    const int row = pass * sweep.kRows + sweep.row;
#pragma unroll
    for (int mask = 1; mask < sweep.kRowThreads; mask *= 2)
      terms[pass].delta += gpu::shuffle_xor(terms[pass].delta, mask);
    if (sweep.column > 0) continue;
    workspace.terms[place.row_in(workspace) + row] = row < out.count ? terms[pass] : RowTerms{INFINITY, 0};
  }

  if (p.deterministic) return;
  float* const sums = workspace.sums + place.row_in(workspace) * HeadSize;
#pragma unroll
  for (int at = 0; at < Workspace::kPadding * HeadSize; at += 4 * kRowThreads) {
    gpu::Vector<float, 4>::store(sums, at + 4 * threadIdx.x, {});
  }
}

// Scales the sums of grad_q and rounds them.
template <class T, int HeadSize>
__global__ void __launch_bounds__(kRowThreads) round_kernel(int64_t first_sample, const __grid_constant__ Backward p,
                                                            const __grid_constant__ Workspace workspace) {
  using Floats = gpu::Vector<float, 4>;
  const RowPlace place(first_sample);
  const Sweep<kRowThreads, HeadSize> sweep;
  const Tokens grad_q = place.of(p.grad_q);
  const float* sums = workspace.sums + place.row_in(workspace) * HeadSize;
#pragma unroll
  for (int first = 0; first < Workspace::kPadding; first += sweep.kRows) {
    const int row = first + sweep.row;
    const Floats even = Floats::load(sums, Workspace::place<HeadSize>(row, sweep.column));
    const Floats odd = Floats::load(sums, Workspace::place<HeadSize>(row, sweep.column + 1));
    gpu::Array<float, kVector> values;
#pragma unroll
    for (unsigned i = 0; i < kVector; ++i) values[i] = p.scale * (i % 2 ? odd : even)[i / 2];
    if (row < grad_q.count) gpu::Vector<T, kVector>::store(grad_q.from(row).first, sweep.column, values);
  }
}

template <class T, int HeadSize>
void launch_backward(const gpu::Launcher& launcher, const Backward& p) {
  using Keys = KeyGradientTiling<HeadSize>;
  using Queries = QueryGradientTiling<HeadSize>;
  const Workspace workspace(p.shape, p.workspace);
  const gpu::Grid rows = RowPlace::grid(p.shape, kRowThreads);
  launcher.launch("launching prepare_kernel", prepare_kernel<T, HeadSize>, rows, p, workspace);
  launcher.launch("launching key_gradient_kernel", key_gradient_kernel<T, Keys>,
                  KeyPlace<Keys::kKeys>::grid(p, Keys::kThreads, sizeof(typename Keys::Shared)), p, workspace);
  if (!p.deterministic) return launcher.launch("launching round_kernel", round_kernel<T, HeadSize>, rows, p, workspace);
  launcher.launch("launching query_gradient_kernel", query_gradient_kernel<T, Queries>,
                  QueryPlace<Queries::kQueries>::grid(p.shape, Queries::kThreads, sizeof(typename Queries::Shared)), p,
                  workspace);
}

void backward(const Backward& p, const gpu::Queue& queue) {
  const gpu::Launcher launcher(queue);
  with_type_and_head_size(
      p, [&](auto type, auto head_size) { launch_backward<decltype(type), decltype(head_size)::value>(launcher, p); });
}

}  // namespace mmvto::attention::cuda
