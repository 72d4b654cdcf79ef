// The main kernel of the backward pass; cuda_backward.cu has the formulas.
//
// One block owns 128 keys of one head of one span, and streams the queries of every sample that attends to them. A warp
// works on the transposes of p and ds for its 16 keys, so both feed grad_v and grad_k straight from its registers. Only
// ds passes through shared memory, for the block's share of grad_q, which it adds to fp32 sums with atomics.
//
// 10 · D FLOPs for each pair of a query and a present key, and two barriers for each tile of queries. The deterministic
// pass leaves grad_q out, which makes it 8 · D. A span that no sample attends to is not read, and gets zeros.
#pragma once

#include "attention/cuda_launch.cuh"
#include "attention/cuda_softmax.cuh"
#include "attention/cuda_spans.cuh"

namespace mmvto::attention::cuda {

struct TokenPair {
  Tokens k, v;
};

// The place of a block that owns a tile of keys. A sample's conditioning tokens are the last tiles of its span.
template <int Keys>
struct KeyPlace : Place {
  Part part;
  Span span;

  static MMVTO_INLINE int tiles(const Problem& p, Part part) { return tile_count(p.parts[part].k.tokens, Keys); }

  static gpu::Grid grid(const Problem& p, int threads, int shared_bytes) {
    const int spans = p.selection.packed() ? p.selection.pool_size : p.shape.samples * p.selection.slots;
    const int span_tiles = tiles(p, kNamed) + tiles(p, kConditioning);
    return {span_tiles > 0 ? spans : 0, threads, 1, shared_bytes, {span_tiles, p.shape.heads}};
  }

  __device__ __forceinline__ KeyPlace(int64_t first_span, const Problem& p)
      : Place(first_span),
        part(tile < tiles(p, kNamed) ? kNamed : kConditioning),
        span(p.selection.packed() ? Span{owner} : Span{owner / p.selection.slots, owner % p.selection.slots}) {
    if (part == kConditioning) tile -= tiles(p, kNamed);
  }

  __device__ __forceinline__ TokenPair of(const KeysAndValues (&parts)[kParts]) const {
    return {parts[part].k.at(span, head).from(tile * Keys), parts[part].v.at(span, head).from(tile * Keys)};
  }
};

template <class T, class Tiling>
class KeyGradients {
 public:
  __device__ __forceinline__ explicit KeyGradients(const Backward& p) : p_(p) {}

  // Leaves k in shared memory, and this warp's part of v in its registers.
  __device__ __forceinline__ void read(const TokenPair& own) {
    start_copy<kThreads>(shared_.k, own.k);
    start_copy<kThreads>(shared_.v, own.v);
    warp_keys_ = own.k.count - int(row_);
    if (warp_keys_ < kRows) store(shared_.grad_logits, row_, 0, Held<kRows, kQueries>{});
    finish_copies();
    v_ = hold(shared_.v, row_);
    __syncthreads();
  }

  // The next q is copied during the whole iteration, and the next grad_out during the work on grad_q.
  __device__ __forceinline__ void add_sample(int sample, int head, const Workspace& workspace) {
    Feed<kThreads, kHeadSize> q(p_.q.at({sample}, head)), grad_out(p_.grad_out.at({sample}, head));
    const unsigned pair = 2 * threadIdx.x;
    const RowTerms* terms = workspace.terms + workspace.row(sample, head) + pair;
    float* sums = workspace.sums + workspace.row(sample, head) * kHeadSize;
    const auto start_grad_out = [&](int left) {
      grad_out.start(shared_.grad_out, left);
      if (pair < kQueries) gpu::copy_async(shared_.terms + pair, terms);
      terms += kQueries;
    };
    q.start(shared_.q[0], p_.shape.queries);
    start_grad_out(p_.shape.queries);
#pragma unroll 1
    for (int left = p_.shape.queries, stage = 0; left > 0; left -= kQueries, stage ^= 1, sums += kQueries * kHeadSize) {
      finish_copies();  // this iteration's queries have landed, and grad_logits is free
      if (left > kQueries) q.start(shared_.q[stage ^ 1], left - kQueries);
      if (warp_keys_ > 0) {
        add_queries(shared_.q[stage], 0);
        add_queries(shared_.q[stage], kHalf);
      }
      __syncthreads();  // grad_logits is whole, and the queries' tiles are free
      if (left > kQueries) start_grad_out(left - kQueries);
      if (!p_.deterministic) add_to_grad_q(sums);
    }
  }

  __device__ __forceinline__ void write(const TokenPair& grads) {
    grad_k_.for_each([&](float& sum, int, int) { sum *= p_.scale; });
    __syncthreads();  // every warp has done with k
    store(shared_.k, row_, 0, rounded<T>(grad_k_));
    store(shared_.v, row_, 0, rounded<T>(grad_v_));
    __syncthreads();
    write_out<kThreads>(shared_.k, grads.k);
    write_out<kThreads>(shared_.v, grads.v);
  }

 private:
  static constexpr int kThreads = Tiling::kThreads, kHeadSize = Tiling::kHeadSize, kQueries = Tiling::kQueries;
  static constexpr int kRows = Tiling::kKeys * gpu::kWarpLanes / kThreads;
  static constexpr int kHalf = kQueries / 2;  // the registers have room for the p and ds of half a tile

  // Keys past the end are 0, so their p may overflow. It reaches only their own rows of grad_k and grad_v, which are
  // never written out, and their rows of grad_logits keep the zeros that `read` put there.
  __device__ __forceinline__ void add_queries(Tile<kQueries, kHeadSize>& q, unsigned first) {
    Sums<kRows, kHalf> p, ds;
    multiply_add<T, kHeadSize>(p, window(shared_.k, row_), window(q, first).transposed());
    multiply_add<T, kHeadSize>(ds, v_, window(shared_.grad_out, first).transposed());
    TermsOfPair terms;
    p.for_each([&](float& weight, int i, int j) {
      if (i == 0 && j % 2 == 0) terms = gpu::load_shared<TermsOfPair>(shared_.terms + first + p.column(j));
      weight = gpu::fast_exp2(fmaf(weight, p_.scale_log2, -terms.of[j % 2].lse_log2));
      ds(i, j) = weight * (ds(i, j) - terms.of[j % 2].delta);
    });
    multiply_add<T, kHalf>(grad_v_, rounded<T>(p), window(shared_.grad_out, first));
    const auto grad_logits = rounded<T>(ds);
    store(shared_.grad_logits, row_, first, grad_logits, warp_keys_);
    multiply_add<T, kHalf>(grad_k_, grad_logits, window(q, first));
  }

  __device__ __forceinline__ void add_to_grad_q(float* sums) {
    constexpr int kSide = 32, kWarpsAcross = kHeadSize / kSide;
    const unsigned query = warp() / kWarpsAcross * kSide, column = warp() % kWarpsAcross * kSide;
    Sums<kSide, kSide> share;
    multiply_add<T, Tiling::kKeys>(share, window(shared_.grad_logits, 0, query).transposed(),
                                   window(shared_.k, 0, column));
    float* const own = sums + Workspace::place<kHeadSize>(query + share.row(0), column + share.column(0));
    share.for_each([&](float value, int i, int j) {
      atomicAdd(own + Workspace::place<kHeadSize>(8 * i, j / 2 * 8 + j % 2), value);
    });
  }

  struct alignas(16) TermsOfPair {
    RowTerms of[2];
  };

  const Backward& p_;
  typename Tiling::Shared& shared_ = gpu::dynamic_shared<typename Tiling::Shared>();
  const unsigned row_ = warp() * kRows;
  int warp_keys_;  // from this warp's first to the end of the span
  Held<kRows, kHeadSize> v_;
  Sums<kRows, kHeadSize> grad_k_, grad_v_;
};

template <class T, class Tiling>
MMVTO_ATTENTION_KERNEL key_gradient_kernel(int64_t first_span, const __grid_constant__ Backward p,
                                           const __grid_constant__ Workspace workspace) {
  using Own = KeyPlace<Tiling::kKeys>;
  KeyGradients<T, Tiling> gradients(p);
  Readers readers;
  int sample = readers.next(p, Place(first_span).owner);
  if (sample >= 0) gradients.read(Own(first_span, p).of(p.parts));
#pragma unroll 1
  while (sample >= 0) {
    gradients.add_sample(sample, Place(first_span).head, workspace);
    sample = readers.next(p, Place(first_span).owner);
  }
  gradients.write(Own(first_span, p).of(p.grads));
}

}  // namespace mmvto::attention::cuda
