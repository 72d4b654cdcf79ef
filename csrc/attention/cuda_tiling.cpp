#include "attention/cuda_tiling.h"

#include "attention/cuda.h"

namespace mmvto::attention::cuda {
namespace {

constexpr int kTermFloats = sizeof(RowTerms) / sizeof(float);

int64_t padded(int queries) { return int64_t{tile_count(queries, Workspace::kPadding)} * Workspace::kPadding; }
int64_t rows(const Shape& shape) { return padded(shape.queries) * shape.heads * shape.samples; }

}  // namespace

Workspace::Workspace(const Shape& shape, float* floats)
    : head_rows(padded(shape.queries)),
      sample_rows(shape.heads * head_rows),
      terms(reinterpret_cast<RowTerms*>(floats)),
      sums(floats + rows(shape) * kTermFloats) {}

int64_t workspace_floats(const Shape& shape, bool deterministic) {
  return rows(shape) * (kTermFloats + (deterministic ? 0 : shape.head_size));
}

std::map<std::string, int> shared_bytes() {
#define MMVTO_ENTRY(...)                      \
  {                                           \
    #__VA_ARGS__, sizeof(__VA_ARGS__::Shared) \
  }
  return {MMVTO_ENTRY(ForwardTiling<64, 128>),  MMVTO_ENTRY(ForwardTiling<128, 64>),
          MMVTO_ENTRY(ForwardTiling<128, 32>),  MMVTO_ENTRY(KeyGradientTiling<64>),
          MMVTO_ENTRY(KeyGradientTiling<128>),  MMVTO_ENTRY(QueryGradientTiling<64>),
          MMVTO_ENTRY(QueryGradientTiling<128>)};
#undef MMVTO_ENTRY
}

}  // namespace mmvto::attention::cuda
