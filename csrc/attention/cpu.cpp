// Cuts a call into tasks and spreads them over threads. No two tasks write the same element, so a call repeats bit for
// bit. Only q's gradient depends on the number of threads, through the order of its sum.
#include "attention/cpu.h"

#include <omp.h>

#include <algorithm>
#include <numeric>

#include "arithmetic.h"
#include "attention/cpu_tasks.h"
#include "instruction_set.h"

namespace mmvto::attention::cpu {
namespace {

constexpr int64_t kMostTaskTiles = 8;           // so that a forward task's results stay in the L2 cache
constexpr double kLeastThreadMultiplies = 1e5;  // less than this is not worth waking a thread for

const Tasks& active_tasks() { return MMVTO_ACTIVE(tasks); }

// The tokens that the parts share out, in units that are never cut.
struct Axis {
  int64_t tokens, unit;

  Axis(const Shape& shape, bool backward)
      : tokens(backward ? shape.keys : shape.queries), unit(backward ? kBlockKeys : kTileQueries) {}

  int64_t units() const { return ceil_div(tokens, unit); }
  int64_t start(int64_t part, int64_t parts) const { return std::min(part * units() / parts * unit, tokens); }
};

int64_t scratch_floats(const Shape& shape, DType dtype, bool backward, int parts) {
  const int64_t queries = backward ? shape.queries : ceil_div(Axis(shape, false).units(), parts) * kTileQueries;
  return active_tasks().scratch_floats(queries, shape.head_size, dtype, backward);
}

template <class Call>
void run(const Call& p, void (*body)(const Call&, const Task&, float*), bool backward, int threads, float* workspace) {
  const Axis axis(p.shape, backward);
  const int64_t scratch = scratch_floats(p.shape, p.q.dtype, backward, p.parts);
#pragma omp parallel for num_threads(threads) schedule(static)
  for (int64_t index = 0; index < p.shape.samples * p.shape.heads * p.parts; ++index) {
    const int64_t head = index / p.parts, part = index % p.parts, first = axis.start(part, p.parts);
    const Task task{head / p.shape.heads, head % p.shape.heads, part, first, axis.start(part + 1, p.parts) - first};
    body(p, task, workspace + omp_get_thread_num() * scratch);
  }
}

}  // namespace

Partition partition(const Shape& shape, DType dtype, bool backward, int most_threads) {
  const int64_t heads = shape.samples * shape.heads, units = Axis(shape, backward).units();
  const double multiplies = double(heads) * shape.queries * shape.keys * shape.head_size;
  const int64_t threads = int64_t(std::clamp<double>(multiplies / kLeastThreadMultiplies, 1, most_threads));
  // Few heads are cut so that every thread gets as many tasks. Each part packs the head's other axis again.
  int64_t parts = heads >= 4 * threads ? 1 : std::min(threads / std::gcd(threads, heads), ceil_div(4 * threads, heads));
  if (!backward) parts *= ceil_div(units, parts * kMostTaskTiles);
  parts = std::min(parts, units);
  const int64_t used = std::min(threads, heads * parts);
  return {int(used), int(parts), used * scratch_floats(shape, dtype, backward, int(parts))};
}

void forward(const Problem& p, int threads, float* workspace) {
  run(p, active_tasks().forward, false, threads, workspace);
}

void backward(const Backward& p, int threads, float* workspace) {
  run(p, active_tasks().backward, true, threads, workspace);
}

}  // namespace mmvto::attention::cpu
