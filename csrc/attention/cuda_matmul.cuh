// A warp's matmuls: Sums += left · right, with the left factor in registers or in a tile, and the right in a
// tile.
#pragma once

#include "attention/cuda_tile.cuh"

namespace mmvto::attention::cuda {

using gpu::Operand;

// An fp32 matrix in a warp's registers. Four lanes share each row.
template <int Rows, int Columns>
struct Sums {
  static constexpr int kOwnRows = Rows / 8, kOwnColumns = Columns / 4;

  gpu::Accumulator parts[Rows / 16][Columns / 8] = {};

  // This lane's element (i, j) is the matrix's (row(i), column(j)).
  __device__ __forceinline__ float& operator()(int i, int j) { return parts[i / 2][j / 2][i % 2 * 2 + j % 2]; }
  static __device__ __forceinline__ int row(int i) { return 8 * i + lane() / 4; }
  static __device__ __forceinline__ int column(int j) { return j / 2 * 8 + lane() % 4 * 2 + j % 2; }

  // Calls `visit(element, i, j)` for each of this lane's.
  template <class Visit>
  __device__ __forceinline__ void for_each(Visit visit) {
#pragma unroll
    for (int j = 0; j < kOwnColumns; ++j) {
#pragma unroll
      for (int i = 0; i < kOwnRows; ++i) visit((*this)(i, j), i, j);
    }
  }
};

// A 16-bit left factor in a warp's registers.
template <int Rows, int Columns>
struct Held {
  Operand parts[Rows / 16][Columns / 16];

  __device__ __forceinline__ Operand left(int row, int column) const { return parts[row / 16][column / 16]; }

  // This lane's elements (i, j) and (i, j + 1), numbered as in Sums.
  __device__ __forceinline__ uint32_t& pair(int i, int j) { return parts[i / 2][j / 4][j % 4 / 2 * 2 + i % 2]; }
};

// A matmul leaves each element in the lane where the next matmul wants it, so this moves nothing between lanes.
template <class T, int Rows, int Columns>
__device__ __forceinline__ Held<Rows, Columns> rounded(Sums<Rows, Columns>& sums) {
  Held<Rows, Columns> held;
  sums.for_each([&](float value, int i, int j) {
    if (j % 2 == 0) held.pair(i, j) = gpu::round_pair<T>(value, sums(i, j + 1));
  });
  return held;
}

// Writes a warp's matrix into a tile at (row, column), less its rows from `rows` on.
template <int TileRows, int Width, int Rows, int Columns>
__device__ __forceinline__ void store(Tile<TileRows, Width>& tile, unsigned row, unsigned column,
                                      Held<Rows, Columns> held, int rows = Rows) {
  using Fragment = Sums<Rows, Columns>;
  const Seat<Width> seat(row + Fragment::row(0), column + Fragment::column(0));
#pragma unroll
  for (int j = 0; j < Fragment::kOwnColumns; j += 2) {
#pragma unroll
    for (int i = 0; i < Fragment::kOwnRows; ++i) {
      gpu::store_shared(seat.in(tile, 8 * i, 4 * j), held.pair(i, j), Fragment::row(i) < rows);
    }
  }
}

// A tile from (row, column) on, or the transpose of that, as either factor. It is read 16×16 at a time.
template <int Rows, int Width, bool Transposed = false>
struct Window {
  Tile<Rows, Width>& tile;
  unsigned row, column;

  __device__ __forceinline__ Window<Rows, Width, !Transposed> transposed() const { return {tile, row, column}; }

  // mma takes the 8×8 parts of a left factor as they are, and those of a right factor transposed.
  __device__ __forceinline__ Operand left(int i, int j) const { return read<Transposed>(i, j); }
  __device__ __forceinline__ Operand right(int i, int j) const { return read<!Transposed>(i, j); }

 private:
  // The parts go down the window and then across it.
  template <bool TransposeParts>
  __device__ __forceinline__ Operand read(int i, int j) const {
    const unsigned down = lane() / 8 % 2 * 8, across = lane() / 16 * 8;
    const Seat<Width> seat(row + lane() % 8 + (Transposed ? across : down), column + (Transposed ? down : across));
    return gpu::load_matrices<TransposeParts>(Transposed ? seat.in(tile, j, i) : seat.in(tile, i, j));
  }
};

template <int Rows, int Width>
__device__ __forceinline__ Window<Rows, Width> window(Tile<Rows, Width>& tile, unsigned row = 0, unsigned column = 0) {
  return {tile, row, column};
}

// Reads 16 whole rows of a tile into registers.
template <int Rows, int Width>
__device__ __forceinline__ Held<16, Width> hold(Tile<Rows, Width>& tile, unsigned row) {
  Held<16, Width> held;
#pragma unroll
  for (int column = 0; column < Width; column += 16) held.parts[0][column / 16] = window(tile, row).left(0, column);
  return held;
}

// sums += left · right, where left has `Depth` columns.
template <class T, int Depth, int Rows, int Columns, class Left, class Right>
__device__ __forceinline__ void multiply_add(Sums<Rows, Columns>& sums, const Left& left, const Right& right) {
#pragma unroll
  for (int k = 0; k < Depth; k += 16) {
    Operand a[Rows / 16];
#pragma unroll
    for (int m = 0; m < Rows / 16; ++m) a[m] = left.left(16 * m, k);
#pragma unroll
    for (int n = 0; n < Columns / 16; ++n) {
      const Operand b = right.right(k, 16 * n);
#pragma unroll
      for (int m = 0; m < Rows / 16; ++m) {
        gpu::mma<T>(sums.parts[m][2 * n], a[m], b[0], b[1]);
        gpu::mma<T>(sums.parts[m][2 * n + 1], a[m], b[2], b[3]);
      }
    }
  }
}

}  // namespace mmvto::attention::cuda
