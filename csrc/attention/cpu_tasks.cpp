// Both passes of flash attention for one head: 4 · D FLOPs for a query and a key going forward, and 10 · D going
// backward.
//
// Scores are held as [key, query], so a lane is a query, and the softmax never reduces across a vector:
//
//   S = K · Qᵀ       P = exp(scale · S − lse)       Oᵀ = Vᵀ · P
//   dP = V · dOᵀ     dS = P ∘ (dP − sum(dO ∘ O))    dV = P · dO      dK = scale · dS · Q      dQᵀ = scale · Kᵀ · dS
#include "attention/cpu_tasks.h"

#include "attention/cpu_packing.h"

namespace mmvto::attention::cpu {
namespace {

static_assert(kTileQueries % kLanes == 0 && kBlockKeys % 2 == 0);

// Over `terms`, and on whole vectors of columns, which the softmax reads.
template <class Terms, Result How>
void multiply(Matrix c, Matrix a, Matrix b, int64_t rows, int64_t columns, int64_t terms) {
  mmvto::multiply<Terms>(c, a, b, rows, round_up(columns, kLanes), {ceil_div(terms, Terms::kDepth)}, How, Nothing{});
}

// What both passes hold. A matrix with a lane for each query has `channels`, `words` or 1 rows for each tile.
template <class Terms>
struct Scratch : Arena {
  const int64_t tiles, channels, words = channels / Terms::kDepth;
  const int64_t wide =
      channels + kLineFloats;  // an odd number of lines, so that a column spreads over the cache's sets
  const Matrix q = take(tiles * words, kTileQueries), k = take(kBlockKeys, words);
  const Matrix scores = take(kBlockKeys, kTileQueries);

  Scratch(float* memory, int64_t queries, int64_t head_size)
      : Arena{memory}, tiles(ceil_div(queries, kTileQueries)), channels(ceil_div(head_size, kLanes) * kLanes) {}
};

template <class Terms>
struct ForwardScratch : Scratch<Terms> {
  using Scratch<Terms>::Scratch, Scratch<Terms>::take, Scratch<Terms>::tiles, Scratch<Terms>::channels;

  const Matrix out = take(tiles * channels, kTileQueries);
  const Matrix maxima = take(tiles, kTileQueries), sums = take(tiles, kTileQueries);
  const Matrix v_across = take(kBlockKeys / Terms::kDepth, this->wide);
  const Matrix weights_across = take(kBlockKeys / Terms::kDepth, kTileQueries);
};

template <class Terms>
struct BackwardScratch : Scratch<Terms> {
  using Scratch<Terms>::Scratch, Scratch<Terms>::take, Scratch<Terms>::tiles, Scratch<Terms>::channels;
  static constexpr int64_t kTileWords = kTileQueries / Terms::kDepth, kBlockWords = kBlockKeys / Terms::kDepth;

  const Matrix grad_out = take(tiles * this->words, kTileQueries), grad_q = take(tiles * channels, kTileQueries);
  const Matrix q_across = take(tiles * kTileWords, channels), grad_out_across = take(tiles * kTileWords, channels);
  const Matrix lse = take(tiles, kTileQueries), deltas = take(tiles, kTileQueries);
  const Matrix v = take(kBlockKeys, this->words), k_across = take(kBlockWords, this->wide);
  const Matrix grad_k = take(kBlockKeys, channels), grad_v = take(kBlockKeys, channels);
  const Matrix grad_weights = take(kBlockKeys, kTileQueries), grad_scores_across = take(kBlockWords, kTileQueries);
  const Matrix weights = take(kBlockKeys, kTileWords), grad_scores = take(kBlockKeys, kTileWords);
};

MMVTO_INLINE void fill(const Matrix& matrix, int64_t rows, float value) {
  for (int64_t i = 0; i < rows * matrix.row_stride; i += kLanes) store(matrix.data + i, value);
}

// Up to `most` of a head's tokens, from `first` and before `end`.
MMVTO_INLINE Tokens tokens_of(const View& view, const Shape& shape, const Task& task, int64_t first, int64_t end,
                              int64_t most) {
  const int64_t offset = task.sample * view.sample_stride + task.head * view.head_stride + first * view.token_stride;
  return {view, offset, lesser(end - first, most), shape.head_size};
}

MMVTO_INLINE float* lse_of(const Problem& p, const Task& task) {
  return p.lse + (task.sample * p.shape.heads + task.head) * p.shape.queries;
}

// Turns a vector of queries' scores into weights, and moves what has been summed so far to the new maximum.
template <class Terms>
void update_softmax(const ForwardScratch<Terms>& s, int64_t tile, int64_t lane, int64_t keys, float scale) {
  const Matrix scores = s.scores.from(0, lane), weights = s.weights_across.from(0, lane);
  const Floats before = load(s.maxima.at(tile, lane));
  Floats highest = before, sum = 0;
  for (int64_t key = 0; key < keys; ++key) highest = greater(highest, load(scores.at(key)));
  const auto weight = [&](const Floats& score) MMVTO_BODY {
    return exp2_up_to_one<typename Terms::Element>((score - highest) * (scale * kLog2E));
  };
  for (int64_t key = 0; key < keys; key += Terms::kDepth) {
    Floats rows[Terms::kDepth];
#pragma GCC unroll 2
    for (int i = 0; i < Terms::kDepth; ++i) {
      if (key + i < keys) rows[i] = weight(load(scores.at(key + i)));
      sum = sum + rows[i];
    }
    store_across<Terms>(weights.at(key / Terms::kDepth), rows);
  }
  const Floats decay = weight(before);
  store(s.maxima.at(tile, lane), highest);
  store(s.sums.at(tile, lane), load(s.sums.at(tile, lane)) * decay + sum);
  const Matrix out = s.out.from(tile * s.channels, lane);
  for (int64_t channel = 0; channel < s.channels; ++channel) store(out.at(channel), load(out.at(channel)) * decay);
}

template <class Terms>
void forward_task(const Problem& p, const Task& task, float* memory) {
  const int64_t head_size = p.shape.head_size;
  const ForwardScratch<Terms> s(memory, task.count, head_size);
  const auto tile_of = [&](const View& view, int64_t tile) {
    return tokens_of(view, p.shape, task, task.first + tile * kTileQueries, task.first + task.count, kTileQueries);
  };
  for (int64_t tile = 0; tile < s.tiles; ++tile) pack_lanes<Terms>(s.q.from(tile * s.words), tile_of(p.q, tile));
  fill(s.out, s.tiles * s.channels, 0), fill(s.sums, s.tiles, 0), fill(s.maxima, s.tiles, -__FLT_MAX__);

  for (int64_t first = 0; first < p.shape.keys; first += kBlockKeys) {
    const auto block_of = [&](const View& view) {
      return tokens_of(view, p.shape, task, first, p.shape.keys, kBlockKeys);
    };
    const int64_t keys = block_of(p.k).count;
    pack_rows<Terms>(s.k, block_of(p.k)), pack_across<Terms>(s.v_across, block_of(p.v));
    for (int64_t tile = 0; tile < s.tiles; ++tile) {
      const int64_t queries = tile_of(p.q, tile).count;
      multiply<Terms, Result::replaces>(s.scores, s.k, s.q.from(tile * s.words), keys, queries, head_size);
      for (int64_t lane = 0; lane < queries; lane += kLanes) update_softmax(s, tile, lane, keys, p.scale);
      const Matrix out = s.out.from(tile * s.channels);
      multiply<Terms, Result::adds>(out, s.v_across.transposed(), s.weights_across, head_size, queries, keys);
    }
  }

  for (int64_t tile = 0; tile < s.tiles; ++tile) {
    const float *maxima = s.maxima.at(tile), *sums = s.sums.at(tile);
    const Tokens out = tile_of(p.out, tile);
    unpack_lanes(out, s.out.from(tile * s.channels), [&](int64_t query) { return 1 / sums[query]; });
    float* lse = lse_of(p, task) + task.first + tile * kTileQueries;
    for (int64_t query = 0; query < out.count; ++query) {
      lse[query] = float(double{maxima[query]} * p.scale + __builtin_logf(sums[query]));
    }
  }
}

// sum(dO ∘ O) for one query.
MMVTO_INLINE float delta_of(const Tokens& grad_out, const Tokens& out, int64_t query) {
  Floats terms = 0;
  for (int64_t channel = 0; channel < out.head_size; channel += kLanes) {
    terms = terms + grad_out.read(query, channel) * out.read(query, channel);
  }
  return total(terms);
}

// Writes P and dS for a vector of queries, in the forms that the three gradients' matmuls take.
template <class Terms>
void differentiate_softmax(const BackwardScratch<Terms>& s, int64_t tile, int64_t lane, int64_t keys, float scale) {
  const Floats lse = load(s.lse.at(tile, lane)), delta = load(s.deltas.at(tile, lane));
  const Matrix scores = s.scores.from(0, lane), grad_weights = s.grad_weights.from(0, lane);
  const Matrix weights = s.weights.from(0, lane / Terms::kDepth), along = s.grad_scores.from(0, lane / Terms::kDepth);
  const Matrix across = s.grad_scores_across.from(0, lane);
  for (int64_t key = 0; key < keys; key += Terms::kDepth) {
    Floats rows[Terms::kDepth];
#pragma GCC unroll 2
    for (int i = 0; i < Terms::kDepth; ++i) {
      if (key + i == keys) continue;
      const Floats weight = exp2_up_to_one<typename Terms::Element>((load(scores.at(key + i)) * scale - lse) * kLog2E);
      rows[i] = weight * (load(grad_weights.at(key + i)) - delta);
      Terms::store_along(weights.at(key + i), weight);
      Terms::store_along(along.at(key + i), rows[i]);
    }
    store_across<Terms>(across.at(key / Terms::kDepth), rows);
  }
}

template <class Terms>
void backward_task(const Backward& p, const Task& task, float* memory) {
  const int64_t head_size = p.shape.head_size, end = task.first + task.count;
  const BackwardScratch<Terms> s(memory, p.shape.queries, head_size);
  const auto tile_of = [&](const View& view, int64_t tile) {
    return tokens_of(view, p.shape, task, tile * kTileQueries, p.shape.queries, kTileQueries);
  };
  fill(s.grad_q, s.tiles * s.channels, 0), fill(s.lse, s.tiles, 0), fill(s.deltas, s.tiles, 0);
  memcpy(s.lse.data, lse_of(p, task), p.shape.queries * sizeof(float));
  for (int64_t tile = 0; tile < s.tiles; ++tile) {
    const Tokens q = tile_of(p.q, tile), grad_out = tile_of(p.grad_out, tile), out = tile_of(p.out, tile);
    pack_lanes<Terms>(s.q.from(tile * s.words), q);
    pack_lanes<Terms>(s.grad_out.from(tile * s.words), grad_out);
    pack_across<Terms>(s.q_across.from(tile * s.kTileWords), q);
    pack_across<Terms>(s.grad_out_across.from(tile * s.kTileWords), grad_out);
    for (int64_t query = 0; query < q.count; ++query) *s.deltas.at(tile, query) = delta_of(grad_out, out, query);
  }

  for (int64_t first = task.first; first < end; first += kBlockKeys) {
    const auto block_of = [&](const View& view) { return tokens_of(view, p.shape, task, first, end, kBlockKeys); };
    const int64_t keys = block_of(p.k).count;
    pack_rows<Terms>(s.k, block_of(p.k)), pack_rows<Terms>(s.v, block_of(p.v));
    pack_across<Terms>(s.k_across, block_of(p.k));
    fill(s.grad_k, keys, 0), fill(s.grad_v, keys, 0);
    for (int64_t tile = 0; tile < s.tiles; ++tile) {
      const int64_t queries = tile_of(p.q, tile).count, row = tile * s.words, across = tile * s.kTileWords;
      multiply<Terms, Result::replaces>(s.scores, s.k, s.q.from(row), keys, queries, head_size);
      multiply<Terms, Result::replaces>(s.grad_weights, s.v, s.grad_out.from(row), keys, queries, head_size);
      for (int64_t lane = 0; lane < queries; lane += kLanes) differentiate_softmax(s, tile, lane, keys, p.scale);
      multiply<Terms, Result::adds>(s.grad_v, s.weights, s.grad_out_across.from(across), keys, head_size, queries);
      multiply<Terms, Result::adds>(s.grad_k, s.grad_scores, s.q_across.from(across), keys, head_size, queries);
      const Matrix grad_q = s.grad_q.from(tile * s.channels);
      multiply<Terms, Result::adds>(grad_q, s.k_across.transposed(), s.grad_scores_across, head_size, queries, keys);
    }
    unpack_rows(block_of(p.grad_k), s.grad_k, p.scale), unpack_rows(block_of(p.grad_v), s.grad_v, 1);
  }

  for (int64_t tile = 0; tile < s.tiles; ++tile) {
    Tokens share = tile_of(p.grad_q, tile);
    share.offset += task.part * p.shape.samples * p.grad_q.sample_stride;
    unpack_lanes(share, s.grad_q.from(tile * s.channels), [&](int64_t) { return p.scale; });
  }
}

int64_t scratch_floats(int64_t queries, int64_t head_size, DType dtype, bool backward) {
  return with_terms(dtype, [&](auto terms) {
    using Terms = decltype(terms);
    return backward ? BackwardScratch<Terms>(nullptr, queries, head_size).used
                    : ForwardScratch<Terms>(nullptr, queries, head_size).used;
  });
}

void forward(const Problem& p, const Task& task, float* scratch) {
  with_terms(p.q.dtype, [&](auto terms) { forward_task<decltype(terms)>(p, task, scratch); });
}

void backward(const Backward& p, const Task& task, float* scratch) {
  with_terms(p.q.dtype, [&](auto terms) { backward_task<decltype(terms)>(p, task, scratch); });
}

}  // namespace

// The build names the table after the instruction set.
const Tasks MMVTO_TABLE{scratch_floats, forward, backward};

}  // namespace mmvto::attention::cpu
