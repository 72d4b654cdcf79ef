// What one block of each kernel owns, and its shared memory. The shapes are starting points, not yet tuned on a GPU.
#pragma once

#include "attention/problem.h"

namespace mmvto::attention::cuda {

// 16-bit elements in shared memory. cuda_tile.cuh says where each one lies.
template <int Rows, int Width>
struct alignas(128) Tile {
  uint16_t elements[Rows * Width];
};

MMVTO_INLINE int tile_count(int tokens, int tile) { return int((unsigned(tokens) + tile - 1) / tile); }

// Each of 4 warps owns 32 queries, so a fragment of k or v that it reads feeds two matmuls.
template <int HeadSize, int Keys>
struct ForwardTiling {
  static constexpr int kHeadSize = HeadSize, kKeys = Keys, kQueries = 128, kThreads = 128;

  struct Shared {
    Tile<kQueries, HeadSize> q;  // and at the end, out
    Tile<kKeys, HeadSize> k, v;
  };
};

// A thread's sums and logits fill 192 registers.
template <int HeadSize>
using WideForwardTiling = ForwardTiling<HeadSize, 8192 / HeadSize>;
// 48 KB. One block's softmax should overlap another's matmuls, so two must fit a consumer GPU's 100 KB.
using NarrowForwardTiling = ForwardTiling<128, 32>;

// What the backward pass needs to know of a query, besides q and grad_out.
struct alignas(8) RowTerms {
  float lse_log2, delta;
};

// Each of 8 warps owns 16 keys, and in each iteration 32×32 of grad_q.
template <int HeadSize>
struct KeyGradientTiling {
  static constexpr int kHeadSize = HeadSize, kKeys = 128, kQueries = 8192 / HeadSize, kThreads = 256;

  struct Shared {
    Tile<kKeys, HeadSize> k;  // and at the end, grad_k
    union {
      Tile<kKeys, HeadSize> v;  // on its way to the registers, and at the end, grad_v
      Tile<kQueries, HeadSize> q[2];
    };
    Tile<kQueries, HeadSize> grad_out;
    Tile<kKeys, kQueries> grad_logits;
    RowTerms terms[kQueries];
  };
};

// Each of 4 warps owns 16 queries.
template <int HeadSize>
struct QueryGradientTiling {
  static constexpr int kHeadSize = HeadSize, kKeys = 64, kQueries = 64, kThreads = 128;

  struct Shared {
    Tile<kKeys, HeadSize> k, v;  // q, grad_out and grad_q pass through them too
  };
};

// The backward pass's fp32 workspace, with a row for each query of each head. A head's rows are padded, so that no
// access needs a mask.
struct Workspace {
  static constexpr int kPadding = 128;  // a multiple of every tile of queries

  int64_t head_rows, sample_rows;
  RowTerms* terms;
  float* sums;  // of grad_q, D for each row. The deterministic pass has none.

  Workspace(const Shape& shape, float* floats);

  MMVTO_INLINE int64_t row(int sample, int head) const { return sample * sample_rows + head * head_rows; }

  // Where a sum lies. Each 8×8 part holds its even columns and then its odd ones, which is how a warp has them: so one
  // atomic instruction covers one 128-byte line.
  template <int HeadSize>
  static MMVTO_INLINE unsigned place(unsigned row, unsigned column) {
    return row / 8 * 8 * HeadSize + column / 8 * 64 + column % 2 * 32 + row % 8 * 4 + column % 8 / 2;
  }
};

}  // namespace mmvto::attention::cuda
