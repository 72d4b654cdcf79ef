// Tiles in shared memory: where an element lies, and how a block fills and empties one.
//
// A row is 128 or 256 bytes, so the same column of every row would fall on the same banks, and ldmatrix reads one
// 16-byte vector from each of 8 rows. So vector v of row r is kept in place v ^ (r % 8). Then 8 rows of one column
// cover all 32 banks, and so do 8 vectors of one row.
#pragma once

#include "attention/cuda_tiling.h"
#include "cuda/intrinsics.cuh"

namespace mmvto::attention::cuda {

constexpr unsigned kVector = 8;  // elements in 16 bytes

__device__ __forceinline__ unsigned lane() { return threadIdx.x % gpu::kWarpLanes; }
__device__ __forceinline__ unsigned warp() { return threadIdx.x / gpu::kWarpLanes; }

// A thread's own place in a tile, such as the row that it names to ldmatrix.
template <int Width>
class Seat {
 public:
  __device__ __forceinline__ Seat(unsigned row, unsigned column)
      : bytes_(2 * (row * Width + (column ^ row % 8 * kVector))) {}

  // The place `row` further down, which is a multiple of 8, and `column` further across, which has no bit in common
  // with the seat's. Given constants, all but three bits go into the instruction's own offset: a few registers serve a
  // tile.
  template <int Rows>
  __device__ __forceinline__ void* in(Tile<Rows, Width>& tile, unsigned row, unsigned column) const {
    char* const swizzled = reinterpret_cast<char*>(&tile) + (bytes_ ^ 2 * (column % 64));
    return swizzled + 2 * (row * Width + column / 64 * 64);
  }

 private:
  unsigned bytes_;
};

// A block moves whole rows, each thread one vector, in as many passes as the tile needs.
template <int Threads, int Width>
struct Sweep {
  static constexpr int kRowThreads = Width / kVector, kRows = Threads / kRowThreads;
  static_assert(kRows % 8 == 0);

  const int row = threadIdx.x / kRowThreads, column = threadIdx.x % kRowThreads * kVector;

  __device__ __forceinline__ Seat<Width> seat() const { return {unsigned(row), unsigned(column)}; }
  __device__ __forceinline__ uint16_t* in(const Tokens& tokens) const {
    return tokens.first + (row * tokens.stride + column);
  }
};

// Copies tokens into shared memory, a tile at a time. Rows past the last token are filled with 0.
template <int Threads, int Width>
class Feed {
 public:
  Feed() = default;
  __device__ __forceinline__ explicit Feed(const Tokens& tokens)
      : from_(reinterpret_cast<const char*>(Rows().in(tokens))), stride_(2 * Rows::kRows * tokens.stride) {}

  // Starts the copy of the next tile, of the `left` tokens that are left.
  template <int TileRows>
  __device__ __forceinline__ void start(Tile<TileRows, Width>& tile, int left) {
    const Rows sweep;
#pragma unroll
    for (int row = 0; row < TileRows; row += sweep.kRows) {
      gpu::copy_async(sweep.seat().in(tile, row, 0), from_ + uint64_t{stride_} * (row / sweep.kRows),
                      row < left - sweep.row);
    }
    from_ += uint64_t{stride_} * (TileRows / sweep.kRows);
  }

 private:
  using Rows = Sweep<Threads, Width>;
  const char* from_;
  unsigned stride_;
};

template <int Threads, int Rows, int Width>
__device__ __forceinline__ void start_copy(Tile<Rows, Width>& tile, const Tokens& tokens) {
  Feed<Threads, Width>(tokens).start(tile, tokens.count);
}

// Until every copy that the block has started has landed, and every warp has come this far.
__device__ __forceinline__ void finish_copies() {
  gpu::wait_for_copies();
  __syncthreads();
}

// Writes a tile over the first tokens, as far as there are any.
template <int Threads, int Rows, int Width>
__device__ __forceinline__ void write_out(Tile<Rows, Width>& tile, const Tokens& tokens) {
  const Sweep<Threads, Width> sweep;
  uint16_t* to = sweep.in(tokens);
#pragma unroll
  for (int row = 0; row < Rows; row += sweep.kRows, to += sweep.kRows * tokens.stride) {
    const uint4 vector = gpu::load_shared<uint4>(sweep.seat().in(tile, row, 0));
    if (row + sweep.row < tokens.count) *reinterpret_cast<uint4*>(to) = vector;
  }
}

}  // namespace mmvto::attention::cuda
