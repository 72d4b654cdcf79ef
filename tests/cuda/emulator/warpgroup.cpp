#include "warpgroup.h"

#include "dtype.h"
#include "emulator.h"
#include "fibers.h"
#include "warp.h"

namespace emulator {
namespace {

constexpr int kTerms = 16, kWarpRows = 16, kMostColumns = 256;

// Element `term` of row or column `line`.
uint16_t element(const char* shared, uint64_t descriptor, bool down, int line, int term) {
  const auto field = [&](int first_bit) { return uint32_t(descriptor >> first_bit & 0x3fff) * 16; };
  const uint32_t start = field(0), leading = field(16), stride = field(32);
  const uint32_t offset = down ? line / 64 * leading + line % 64 * 2 + term / 8 * stride + term % 8 * 128
                               : line / 8 * stride + line % 8 * 128 + term * 2;
  return *reinterpret_cast<const uint16_t*>(shared + swizzled(start + offset));
}

struct Lane {
  const Wgmma* instruction;
  float* sums;
};

void run(void* const* lanes) {
  const Wgmma& w = *static_cast<Lane*>(lanes[0])->instruction;
  if (w.a >> 46 != 1 << 16 || w.b >> 46 != 1 << 16) fail("a descriptor has a base offset, or another swizzle");
  const auto value = [&](uint16_t bits) {
    return w.bfloat16 ? to_float(mmvto::BFloat16{bits}) : to_float(mmvto::Float16{bits});
  };
  double b[kTerms][kMostColumns];
  for (int term = 0; term < kTerms; ++term) {
    for (int column = 0; column < w.columns; ++column)
      b[term][column] = value(element(w.shared, w.b, w.down_b, column, term));
  }
  for (int row = 0; row < kWarpRows; ++row) {
    double products[kMostColumns] = {};
    for (int term = 0; term < kTerms; ++term) {
      const double a = value(element(w.shared, w.a, w.down_a, w.first_row + row, term));
      for (int column = 0; column < w.columns; ++column) products[column] += a * b[term][column];
    }
    for (int column = 0; column < w.columns; ++column) {
      float& sum =
          static_cast<Lane*>(lanes[row % 8 * 4 + column % 8 / 2])->sums[column / 8 * 4 + row / 8 * 2 + column % 2];
      sum = truncated(sum + products[column], 1);
    }
  }
  ++counts().mmas;
}

}  // namespace

uint64_t Wgmma::checksum() const {
  uint64_t sum = 0;
  for (int term = 0; term < kTerms; ++term) {
    for (int row = 0; row < kWarpRows; ++row) sum = sum * 31 + element(shared, a, down_a, first_row + row, term);
    for (int column = 0; column < columns; ++column) sum = sum * 31 + element(shared, b, down_b, column, term);
  }
  return sum;
}

void wgmma(const Wgmma& instruction, float* sums) {
  Lane own{&instruction, sums};
  run_in_warp(run, &own);
}

}  // namespace emulator
