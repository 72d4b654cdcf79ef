// Cuts the tokens into splits and spreads those over threads. The splits depend on the shape alone, and their sums
// merge in a fixed order, so results repeat bit for bit.
#include "tokens/cpu.h"

#include <algorithm>
#include <cmath>
#include <memory>
#include <vector>

#include "arithmetic.h"
#include "instruction_set.h"

namespace mmvto::tokens {
namespace {

// Starting points, not yet tuned. A split's tokens also bound the length of an fp32 sum.
constexpr int64_t kSplitTokens = 64, kSplitElements = 1 << 14, kElementsWorthAThread = 1 << 15;

const RowKernels& kernels() { return MMVTO_ACTIVE(rows); }

// Calls body(split, its index) for each `length` items of each sample. An item has `width` elements.
template <class Body>
void for_each_split(int64_t samples, int64_t items, int64_t width, int64_t length, int threads, Body body) {
  const int64_t splits = ceil_div(items, length);
  threads = int(std::clamp<int64_t>(samples * items * width / kElementsWorthAThread, 1, threads));
#pragma omp parallel for schedule(static) num_threads(threads)
  for (int64_t index = 0; index < samples * splits; ++index) {
    const int64_t first = index % splits * length;
    body(Split{index / splits, first, std::min(first + length, items)}, index);
  }
}

// Gate, 1 + scale and shift as fp32 [B, 3, W].
std::vector<float> modulation_of(const AdaLN& p) {
  std::vector<float> modulation(p.samples * 3 * p.width);
  for (int64_t sample = 0; sample < p.samples; ++sample) {
    float* row = &modulation[sample * 3 * p.width];
    for (int64_t column = 0; column < p.width; ++column) {
      row[column] = p.gate.get(sample, column, 0);
      row[p.width + column] = 1 + p.scale.get(sample, column, 0);
      row[2 * p.width + column] = p.shift.get(sample, column, 0);
    }
  }
  return modulation;
}

template <class Problem, class Kernel>
void run_head_norm(const Problem& p, int threads, Kernel kernel) {
  std::vector<float> gains(p.heads);
  for (int64_t head = 0; head < p.heads; ++head) gains[head] = std::exp(p.log_gain.get(0, head, 0));
  for_each_split(p.samples, p.tokens, p.heads * p.size, kSplitTokens, threads,
                 [&](Split split, int64_t) { kernel(p, split, gains.data()); });
}

}  // namespace

void run(const AdaLNForward& p, int threads) {
  const std::vector<float> modulation = modulation_of(p);
  for_each_split(p.samples, p.tokens, p.width, kSplitTokens, threads, [&](Split split, int64_t) {
    kernels().adaln_forward(p, split, &modulation[split.sample * 3 * p.width]);
  });
}

void run(const AdaLNBackward& p, int threads) {
  const std::vector<float> modulation = modulation_of(p);
  const int64_t splits = ceil_div(p.tokens, kSplitTokens), entries = 3 * p.width;
  const std::unique_ptr<float[]> partials(new float[p.samples * splits * entries]);  // each split clears its own
  for_each_split(p.samples, p.tokens, p.width, kSplitTokens, threads, [&](Split split, int64_t index) {
    kernels().adaln_backward(p, split, &modulation[split.sample * entries], &partials[index * entries]);
  });
  constexpr int64_t kColumns = 256;
  for_each_split(p.samples, entries, splits, kColumns, threads, [&](Split columns, int64_t) {
    double totals[kColumns] = {};
    const int64_t count = columns.last - columns.first;
    for (int64_t split = 0; split < splits; ++split) {
      const float* row = &partials[(columns.sample * splits + split) * entries + columns.first];
      for (int64_t i = 0; i < count; ++i) totals[i] += row[i];
    }
    std::copy_n(totals, count, p.grad_modulation + columns.sample * entries + columns.first);
  });
}

void run(const Gelu& p, int threads) {
  for_each_split(1, p.count, 1, kSplitElements, threads, [&](Split split, int64_t) { kernels().gelu(p, split); });
}

void run(const HeadNormForward& p, int threads) { run_head_norm(p, threads, kernels().head_norm_forward); }
void run(const HeadNormBackward& p, int threads) { run_head_norm(p, threads, kernels().head_norm_backward); }

}  // namespace mmvto::tokens
