// Which tokens a block owns, and which it streams past them. The selection is read here, on the device.
#pragma once

#include <cmath>

#include "attention/cuda_tile.cuh"
#include "cuda/launch.cuh"

namespace mmvto::attention::cuda {

// A grid is tiles × heads × owners. So blocks that run together stream the same head and share it in L2, and a block's
// place costs no division and no register.
struct Place {
  int owner;  // a sample, or a span of keys
  int head, tile;

  __device__ __forceinline__ explicit Place(int64_t first_owner, uint3 block = gpu::block_index())
      : owner(int(first_owner) + block.z), head(block.y), tile(block.x) {}
};

// The place of a block that owns a tile of one sample's queries.
template <int Queries>
struct QueryPlace : Place {
  using Place::Place;

  static gpu::Grid grid(const Shape& shape, int threads, int shared_bytes = 0) {
    return {shape.samples, threads, 1, shared_bytes, {tile_count(shape.queries, Queries), shape.heads}};
  }

  __device__ __forceinline__ Tokens of(const View& view) const { return view.at({owner}, head).from(tile * Queries); }

  // Of the block's first query, in the [B, H, Lq] log-sum-exp and in the workspace.
  __device__ __forceinline__ int64_t row_in(const Shape& shape) const {
    return (int64_t{owner} * shape.heads + head) * shape.queries + tile * Queries;
  }
  __device__ __forceinline__ int64_t row_in(const Workspace& rows) const {
    return rows.row(owner, head) + tile * Queries;
  }
};

// What the selection says of one slot of a sample.
struct Slot {
  bool valid, present;  // it is not valid if it names a garment outside the pool
  Span span;

  __device__ __forceinline__ Slot(const Selection& selection, int sample, int slot) {
    const int64_t entry = selection[sample * selection.slots + slot];
    valid = !selection.packed() || (-1 <= entry && entry < selection.pool_size);
    present = valid && entry != (selection.packed() ? -1 : 0);
    span = selection.packed() ? Span{int(entry)} : Span{sample, slot};
  }
};

// NaN if any of the sample's slots is not valid.
__device__ __forceinline__ float count_absent(const Selection& selection, int sample) {
  float absent = 0;
#pragma unroll 1
  for (int index = 0; index < selection.slots; ++index) {
    const Slot slot(selection, sample, index);
    absent += slot.valid ? !slot.present : NAN;
  }
  return absent;
}

// Walks over the spans that a block's sample attends to: those that the selection names, then its conditioning tokens.
template <int Threads, int Width>
class Spans {
 public:
  Feed<Threads, Width> k = {}, v = {};

  __device__ __forceinline__ Spans(const Problem& p, int64_t first_sample) : p_(p), first_sample_(first_sample) {}

  // Points the feeds at the next span that has any tokens, and returns how many. Returns 0 at the end.
  __device__ __forceinline__ int next() {
    const Place place(first_sample_);
#pragma unroll 1
    while (++index_ < p_.selection.slots) {
      const Slot slot(p_.selection, place.owner, index_);
      if (slot.present && p_.parts[kNamed].k.tokens > 0) return open(p_.parts[kNamed], slot.span, place.head);
    }
    return index_ == p_.selection.slots ? open(p_.parts[kConditioning], {place.owner}, place.head) : 0;
  }

 private:
  __device__ __forceinline__ int open(const KeysAndValues& part, Span span, int head) {
    k = Feed<Threads, Width>(part.k.at(span, head));
    v = Feed<Threads, Width>(part.v.at(span, head));
    return part.k.tokens;
  }

  const Problem& p_;
  int64_t first_sample_;
  int index_ = -1;
};

// Streams a sample's keys and values, in either order, through two tiles: each is filled while the other is in use.
// `use_second` gets the number of tokens from the tile's first to the end of its span.
template <class Spans, class Feed, int Rows, int Width, class UseFirst, class UseSecond>
__device__ __forceinline__ void stream(Spans& spans, Feed& first, Tile<Rows, Width>& first_tile, UseFirst use_first,
                                       Feed& second, Tile<Rows, Width>& second_tile, UseSecond use_second) {
  int left = spans.next();
  if (left > 0) first.start(first_tile, left);
#pragma unroll 1
  while (left > 0) {
    finish_copies();  // the first tile has landed, and the second is free
    second.start(second_tile, left);
    use_first();
    finish_copies();  // the second tile has landed, and the first is free
    const int next_left = left > Rows ? left - Rows : spans.next();
    if (next_left > 0) first.start(first_tile, next_left);
    use_second(left);
    left = next_left;
  }
}

// The samples that attend to one span, in order, and once for each slot that names it.
class Readers {
 public:
  // The next one, or -1. The whole warp must call it.
  __device__ __forceinline__ int next(const Problem& p, int span) {
    const Selection& selection = p.selection;
    if (!selection.packed()) return searched_++ == 0 && selection[span] ? span / selection.slots : -1;
    const int entries = p.shape.samples * selection.slots;
    for (; searched_ < entries; searched_ += gpu::kWarpLanes) {
      const int own = searched_ + lane();
      if (const uint32_t found = gpu::ballot(own < entries && selection[own] == span)) {
        searched_ += __ffs(found);
        return (searched_ - 1) / selection.slots;
      }
    }
    return -1;
  }

 private:
  int searched_ = 0;
};

}  // namespace mmvto::attention::cuda
