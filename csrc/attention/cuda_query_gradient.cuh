// grad_q of the deterministic backward pass; cuda_backward.cu has the formulas.
//
// One block owns 64 queries of one head of one sample, holds their q and grad_out in registers, and streams the spans
// past them as the forward pass does. 6 · D FLOPs for each pair of a query and a present key, and no atomics.
#pragma once

#include "attention/cuda_launch.cuh"
#include "attention/cuda_softmax.cuh"
#include "attention/cuda_spans.cuh"

namespace mmvto::attention::cuda {

template <class T, class Tiling>
MMVTO_ATTENTION_KERNEL query_gradient_kernel(int64_t first_sample, const __grid_constant__ Backward p,
                                             const __grid_constant__ Workspace workspace) {
  constexpr int kThreads = Tiling::kThreads, kRows = Tiling::kQueries * gpu::kWarpLanes / kThreads;
  static_assert(Tiling::kQueries == Tiling::kKeys);
  using Logits = Sums<kRows, Tiling::kKeys>;
  auto& shared = gpu::dynamic_shared<typename Tiling::Shared>();
  const QueryPlace<Tiling::kQueries> place(first_sample);
  const unsigned row = warp() * kRows;
  start_copy<kThreads>(shared.k, place.of(p.q));
  start_copy<kThreads>(shared.v, place.of(p.grad_out));
  const RowTerms* rows = workspace.terms + place.row_in(workspace) + row;
  const RowTerms terms[] = {rows[Logits::row(0)], rows[Logits::row(1)]};
  finish_copies();
  const auto q = hold(shared.k, row), grad_out = hold(shared.v, row);
  __syncthreads();

  Sums<kRows, Tiling::kHeadSize> grad_q;
  Logits ds;
  const auto use_values = [&] {
    ds = {};
    multiply_add<T, Tiling::kHeadSize>(ds, grad_out, window(shared.v).transposed());
  };
  const auto use_keys = [&](int keys) {
    Logits logits;
    multiply_add<T, Tiling::kHeadSize>(logits, q, window(shared.k).transposed());
    mask_ragged(logits, keys);
    logits.for_each([&](float logit, int i, int j) {
      ds(i, j) = gpu::fast_exp2(fmaf(logit, p.scale_log2, -terms[i].lse_log2)) * (ds(i, j) - terms[i].delta);
    });
    multiply_add<T, Tiling::kKeys>(grad_q, rounded<T>(ds), window(shared.k));
  };
  Spans<kThreads, Tiling::kHeadSize> spans{p, first_sample};
  stream(spans, spans.v, shared.v, use_values, spans.k, shared.k, use_keys);

  grad_q.for_each([&](float& sum, int, int) { sum *= p.scale; });
  store(shared.v, row, 0, rounded<T>(grad_q));  // `stream` leaves its first tile free
  __syncthreads();
  write_out<kThreads>(shared.v, place.of(p.grad_q));
}

}  // namespace mmvto::attention::cuda
