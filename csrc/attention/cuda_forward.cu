// The forward pass: out = softmax(scale · q kᵀ) v over a sample's present spans, and each row's log-sum-exp.
//
// One block owns 128 queries of one head of one sample, and streams the spans past them. Logits and weights never leave
// the registers, and absent spans are never read: with `zeros`, their keys join the sum at the end.
//
// 4 · D FLOPs for each pair of a query and a present key, and two barriers for each tile of keys. Reads q once and
// writes out once; k and v come from L2 after the first block of a head has read them.
#include "attention/cuda.h"
#include "attention/cuda_launch.cuh"
#include "attention/cuda_softmax.cuh"
#include "attention/cuda_spans.cuh"

namespace mmvto::attention::cuda {

template <class T, class Tiling>
MMVTO_ATTENTION_KERNEL forward_kernel(int64_t first_sample, const __grid_constant__ Forward p) {
  constexpr int kThreads = Tiling::kThreads, kRows = Tiling::kQueries * gpu::kWarpLanes / kThreads;
  auto& shared = gpu::dynamic_shared<typename Tiling::Shared>();
  using Own = QueryPlace<Tiling::kQueries>;
  const unsigned row = warp() * kRows;
  start_copy<kThreads>(shared.q, Own(first_sample).of(p.q));

  Sums<kRows, Tiling::kHeadSize> out;
  OnlineSoftmax<kRows> softmax(p.scale_log2);
  Sums<kRows, Tiling::kKeys> logits;
  const auto use_keys = [&] {
    logits = {};
    multiply_add<T, Tiling::kHeadSize>(logits, window(shared.q, row), window(shared.k).transposed());
  };
  const auto use_values = [&](int keys) {
    mask_ragged(logits, keys);
    softmax.admit(logits, out);
    // A few keys at a time, so that the exponentials of the next run behind the matmuls of these.
    constexpr int kFew = 32;
#pragma unroll
    for (int key = 0; key < Tiling::kKeys; key += kFew) {
      multiply_add<T, kFew>(out, softmax.template weigh<T, kFew>(logits, key), window(shared.v, key));
    }
  };
  Spans<kThreads, Tiling::kHeadSize> spans{p, first_sample};
  stream(spans, spans.k, shared.k, use_keys, spans.v, shared.v, use_values);

  const Own place(first_sample);
  const auto lse =
      softmax.finish(out, count_absent(p.selection, place.owner) * (p.zeros ? p.parts[kNamed].k.tokens : 0));
  finish_copies();  // that of q, if there were no keys
  store(shared.q, row, 0, rounded<T>(out));
  __syncthreads();
  const Tokens own_out = place.of(p.out);
  write_out<kThreads>(shared.q, own_out);
  float* const own_lse = p.lse + place.row_in(p.shape);
#pragma unroll
  for (int i = 0; i < out.kOwnRows; ++i) {
    const int query = row + out.row(i);
    if (out.column(0) == 0 && query < own_out.count) own_lse[query] = lse[i];
  }
}

template <class T, class Tiling>
void launch_forward(const gpu::Launcher& launcher, const Forward& p) {
  const gpu::Grid grid = QueryPlace<Tiling::kQueries>::grid(p.shape, Tiling::kThreads, sizeof(typename Tiling::Shared));
  launcher.launch("launching forward_kernel", forward_kernel<T, Tiling>, grid, p);
}

void forward(const Forward& p, const gpu::Queue& queue) {
  const gpu::Launcher launcher(queue);
  with_type_and_head_size(p, [&](auto type, auto head_size) {
    using T = decltype(type);
    using Wide = WideForwardTiling<decltype(head_size)::value>;
    const bool two_fit = 2 * int(sizeof(typename Wide::Shared)) < launcher.device_info().multiprocessor_shared_bytes;
    if (head_size == NarrowForwardTiling::kHeadSize && !two_fit)
      return launch_forward<T, NarrowForwardTiling>(launcher, p);
    launch_forward<T, Wide>(launcher, p);
  });
}

}  // namespace mmvto::attention::cuda
