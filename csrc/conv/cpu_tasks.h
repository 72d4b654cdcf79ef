// What one thread does. cpu_tasks.cpp is compiled once for each instruction set, and cpu.cpp cuts the work up.
#pragma once

#include "arithmetic.h"
#include "conv/problem.h"

namespace mmvto::conv {

struct Range {
  int64_t first, count;
};

// A rectangle of one sample's positions.
struct Tile {
  int64_t sample;
  Range rows, columns;
};

// Tiles of one size that cover each sample's grid. They run down each column, so that a tile's top halo is
// still in the cache. Those on the far edges are cut short, and any past the last is empty.
struct Tiling {
  int64_t samples, height, width, tile_height, tile_width;
  int64_t multiple = 1;  // empty tiles make each sample's count a multiple of this

  MMVTO_INLINE int64_t down() const { return ceil_div(height, tile_height); }
  MMVTO_INLINE int64_t covering() const { return down() * ceil_div(width, tile_width); }
  MMVTO_INLINE int64_t per_sample() const { return round_up(covering(), multiple); }
  MMVTO_INLINE int64_t count() const { return samples * per_sample(); }
  MMVTO_INLINE Tile operator[](int64_t index) const {
    const int64_t within = index % per_sample();
    if (index >= count() || within >= covering()) return {0, {height + 1, 0}, {0, 0}};
    const int64_t row = within % down() * tile_height, column = within / down() * tile_width;
    return {
        index / per_sample(), {row, lesser(tile_height, height - row)}, {column, lesser(tile_width, width - column)}};
  }
};

// The shape of the matmul's operands on this instruction set.
struct Operands {
  int64_t depth;  // terms in a word
  int64_t register_lanes, panel_lanes;
};

// A weight gradient's task: some inputs and outputs, summed over some groups of `depth` tiles.
struct Block {
  Range inputs, outputs, groups;
};

// A function that returns a count of floats only counts if it is given no memory.
struct Tasks {
  Operands (*operands)(DType);
  // Packs one strip of the weight: a register's worth of whichever axis is outermost in memory.
  int64_t (*pack_weight)(const Convolution&, int64_t strip, float* packed);
  // Computes some outputs of a tile, and adds their two sums to `sums`, [2, C]. `packed` may be null.
  int64_t (*convolve)(const Convolution&, const Tiling&, const Tile&, Range outputs, const float* packed, double* sums,
                      float* scratch);
  // `partial` gets round_up(inputs, register_lanes) · taps · round_up(outputs, panel_lanes) floats. A block that
  // has all the groups `writes` the gradient itself.
  int64_t (*sum_block)(const WeightGradient&, const Tiling&, const Block&, bool writes, float* partial, float* scratch);
  // Writes the total of `count` partials, which lie `stride` apart, for some of a block's outputs.
  void (*write_block)(const WeightGradient&, const Block&, Range outputs, float* partials, int64_t count,
                      int64_t stride);
  // Returns how many multiplications it made.
  int64_t (*spin)(DType, int64_t rounds);
};

extern const Tasks conv_tasks_baseline, conv_tasks_avx2, conv_tasks_avx512, conv_tasks_avx512_bf16;

}  // namespace mmvto::conv
