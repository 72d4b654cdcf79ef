// Builds the problems of problem.h from what Python passes: addresses as integers, 0 for an absent tensor.
#pragma once

#include <array>
#include <stdexcept>
#include <tuple>

#include "attention/problem.h"

namespace mmvto::attention {

// samples, queries, heads, head size
using ShapeArgument = std::tuple<int, int, int, int>;
// address, then the strides of a row, a column, a token and a head
using ViewArgument = std::tuple<uintptr_t, int64_t, int64_t, int64_t, int64_t>;
// k, v, tokens
using PartArgument = std::tuple<ViewArgument, ViewArgument, int>;
// address, bytes in an entry, whether it is on the CPU, slots, rows of k
using SelectionArgument = std::tuple<uintptr_t, int, bool, int, int>;
// shape, dtype, scale, q, parts, selection
using ProblemArgument =
    std::tuple<ShapeArgument, int, float, ViewArgument, std::array<PartArgument, kParts>, SelectionArgument>;

inline Shape make_shape(const ShapeArgument& shape) {
  const auto [samples, queries, heads, head_size] = shape;
  return {samples, queries, heads, head_size};
}

inline View make_view(const ViewArgument& view, int tokens) {
  const auto [address, row, column, token, head] = view;
  if (tokens > 1 && token > View::kMostTokenStride) {
    throw std::length_error("backend 'cuda' cannot write tokens over 2^25 elements apart; pass contiguous tensors");
  }
  // PyTorch allows any stride on an axis of one, and even an address that is not read should be aligned.
  return {reinterpret_cast<uint16_t*>(address), row, column, head, tokens > 1 ? unsigned(token) : 0, tokens};
}

inline KeysAndValues make_part(const PartArgument& part) {
  const auto& [k, v, tokens] = part;
  return {make_view(k, tokens), make_view(v, tokens)};
}

inline Selection make_selection(const SelectionArgument& argument, int samples) {
  const auto [address, entry_bytes, on_host, slots, pool_size] = argument;
  Selection selection{reinterpret_cast<const void*>(address), entry_bytes, slots, pool_size, {}};
  if (int64_t{samples} * slots > 1 << 30) throw std::length_error("a batch may have at most 2^30 slots");
  if (!on_host) return selection;
  if (samples * slots > Selection::kHostEntries)
    throw std::length_error("this selection is too large to stay on the CPU");
  for (int index = 0; index < samples * slots; ++index) selection.host_entries[index] = int32_t(selection[index]);
  selection.entries = nullptr;
  return selection;
}

inline Problem make_problem(const ProblemArgument& problem) {
  const auto& [sizes, dtype, scale, q, parts, selection] = problem;
  const Shape shape = make_shape(sizes);
  return {shape,
          DType(dtype),
          scale,
          scale * kLog2E,
          make_view(q, shape.queries),
          {make_part(parts[kNamed]), make_part(parts[kConditioning])},
          make_selection(selection, shape.samples)};
}

// problem, zeros, out, lse
using ForwardArgument = std::tuple<ProblemArgument, bool, ViewArgument, uintptr_t>;

inline Forward make_forward(const ForwardArgument& forward) {
  const auto& [problem, zeros, out, lse] = forward;
  const Problem p = make_problem(problem);
  return {p, zeros, make_view(out, p.shape.queries), reinterpret_cast<float*>(lse)};
}

// problem, deterministic, views in the order of `Backward`, lse, workspace
using BackwardArgument = std::tuple<ProblemArgument, bool, std::array<ViewArgument, 7>, uintptr_t, uintptr_t>;

inline Backward make_backward(const BackwardArgument& backward) {
  const auto& [problem, deterministic, views, lse, workspace] = backward;
  const Problem p = make_problem(problem);
  return {p,
          deterministic,
          make_view(views[0], p.shape.queries),
          make_view(views[1], p.shape.queries),
          make_view(views[2], p.shape.queries),
          {make_part({views[3], views[4], p.parts[kNamed].k.tokens}),
           make_part({views[5], views[6], p.parts[kConditioning].k.tokens})},
          reinterpret_cast<const float*>(lse),
          reinterpret_cast<float*>(workspace)};
}

}  // namespace mmvto::attention
