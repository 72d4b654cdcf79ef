// Rounds a tensor to 8 bits and back, and finds the ranges that an int8 matmul needs, on the CPU.
// `mmvto_fast/ops/quantize/reference.py` describes both.
//
// Python has checked every size and owns every buffer, and no size is 0. Results do not depend on the number of
// threads.
#pragma once

#include <tuple>

#include "dtype.h"

namespace mmvto::quantize {

constexpr int64_t kRunPixels = 256;

struct Problem {
  int64_t samples, pixels, channels;
  bool channels_last;
  DType dtype;
  void* values;
  uint8_t* codes;  // in the order of the values
  float* grids;    // [samples, runs, 2, channels]: each run's least value and its step
};

// samples, pixels, channels, channels_last, dtype; then the addresses of values, codes and grids
using ProblemArgument = std::tuple<int64_t, int64_t, int64_t, bool, int, uintptr_t, uintptr_t, uintptr_t>;

void encode_cpu(const ProblemArgument& problem, int threads);
void decode_cpu(const ProblemArgument& problem, int threads);

// A contiguous [samples, rows, columns] tensor, whose ranges are wanted. `peaks` may be null.
struct Scan {
  int64_t samples, rows, columns;
  DType dtype;
  const void* values;
  const float* peaks;
  float* results;
};

// samples, rows, columns, dtype; then the addresses of values, peaks and results
using ScanArgument = std::tuple<int64_t, int64_t, int64_t, int, uintptr_t, uintptr_t, uintptr_t>;

enum GridRow { kPerStep, kZero, kStep, kPeak };

// Writes [samples, parts, 2, columns], for even parts of the rows.
void column_extremes_cpu(const ScanArgument& scan, int64_t parts, int threads);
// Writes [4, samples]: all the rows of a sample share a grid.
void row_grids_cpu(const ScanArgument& scan, int threads);

// What one thread takes at a time: a run of one sample's pixels, in some channels.
struct Tile {
  int64_t offset;  // of its first element
  int64_t pixels, channels;
  float *least, *step;  // of its first channel
};

// The most that a tile has. It is read twice, the second time from the cache.
constexpr int64_t kTileChannels = 128;

// cpu_tiles.cpp is compiled once for each instruction set.
struct TileKernels {
  void (*encode)(const Problem&, Tile);
  void (*decode)(const Problem&, Tile);
  // Of the rows from `first` to `end`, counted over all samples.
  void (*column_extremes)(const Scan&, int64_t first, int64_t end, float* extremes);
  void (*row_grid)(const Scan&, int64_t sample);
};

extern const TileKernels tiles_baseline, tiles_avx2, tiles_avx512, tiles_avx512_bf16;

}  // namespace mmvto::quantize
