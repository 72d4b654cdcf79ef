// `wgmma` on operands in shared memory with the 128-byte swizzle, as the PTX manual and CuTe's GMMA layouts have it.
#pragma once

#include <cstdint>

namespace emulator {

struct Wgmma {
  const char* shared;  // where address 0 would be
  uint64_t a, b;       // matrix descriptors
  bool down_a, down_b, bfloat16;
  int columns, first_row;  // a warp has 16 rows

  // Of all that the warp's part reads.
  uint64_t checksum() const;
};

// The whole warp calls it, each lane with its own sums.
void wgmma(const Wgmma& instruction, float* sums);

inline uint32_t swizzled(uint32_t address) { return address ^ (address >> 7 & 7) << 4; }

}  // namespace emulator
