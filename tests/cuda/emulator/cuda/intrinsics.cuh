// The emulator's twin of csrc/cuda/intrinsics.cuh, which it hides by coming first on the include path.
#pragma once

#include <cuda_runtime.h>

#include <cassert>
#include <cmath>
#include <iterator>
#include <type_traits>

#include "cuda/array.cuh"
#include "dtype.h"
#include "warp.h"

namespace mmvto::gpu {

template <class T>
T& shared_of(int rank) {
  static const emulator::SharedVariable variable(sizeof(T));
  return *static_cast<T*>(variable.of(rank));
}

template <class T>
T& shared() {
  return shared_of<T>(emulator::cluster_rank());
}

template <class T>
T& dynamic_shared() {
  return *static_cast<T*>(emulator::dynamic_shared(sizeof(T)));
}

// Where address 0 of shared memory would be. The launch's part starts up to 1 KB after it.
inline uintptr_t shared_origin() { return reinterpret_cast<uintptr_t>(&dynamic_shared<char>()) / 1024 * 1024; }

inline uint32_t shared_address(const void* at) { return uint32_t(reinterpret_cast<uintptr_t>(at) - shared_origin()); }

template <class T>
T load_shared(const void* from) {
  emulator::note_shared_access(from, sizeof(T));
  return *static_cast<const T*>(from);
}

template <class T>
void store_shared(void* to, const T& value, bool wanted = true) {
  emulator::note_shared_access(wanted ? to : nullptr, sizeof(T));
  if (wanted) *static_cast<T*>(to) = value;
}

inline void sync_cluster() { emulator::sync_cluster(); }
inline uint3 block_index() { return blockIdx; }
inline uint32_t ballot(bool vote) { return emulator::ballot(vote); }

template <class T>
T shuffle_xor(T value, int mask) {
  emulator::shuffle(reinterpret_cast<uint32_t*>(&value), sizeof value / 4, (threadIdx.x % kWarpLanes) ^ mask);
  return value;
}

// As far off as PTX allows.
inline float fast_exp2(float value) { return emulator::truncated(std::exp2(double{value}), 2); }
inline float fast_reciprocal(float value) { return emulator::truncated(1.0 / value, 1); }

template <class T>
uint32_t round_pair(float low, float high) {
  return uint32_t{from_float<T>(high).bits} << 16 | from_float<T>(low).bits;
}

// The copy may land at any time from here to the wait. So the old bytes turn to NaN now, and the new ones come then.
inline void copy_async(void* to, const void* from, bool wanted = true) {
  assert(reinterpret_cast<uintptr_t>(from) % sizeof(uint4) == 0);
  auto& [copies, count] = emulator::copies_in_flight();
  assert(count < int(std::size(copies)));
  copies[count++] = {wanted ? *static_cast<const uint4*>(from) : uint4{}, static_cast<uint4*>(to)};
  store_shared(to, uint4{~0u, ~0u, ~0u, ~0u});
}

// Copies land in no promised order, so the last one goes first.
inline void wait_for_copies() {
  for (auto& [copies, count] = emulator::copies_in_flight(); count > 0; --count) {
    *copies[count - 1].to = copies[count - 1].data;
  }
}

template <bool Transpose>
Operand load_matrices(const void* row) {
  Operand parts;
  emulator::distribute_rows(load_shared<uint4>(row), Transpose, parts.at);
  return parts;
}

template <class T>
void mma(Accumulator& c, const Operand& a, uint32_t b0, uint32_t b1) {
  emulator::mma(std::is_same_v<T, BFloat16>, c.at, a.at, b0, b1);
}

}  // namespace mmvto::gpu
