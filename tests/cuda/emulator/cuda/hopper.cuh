// The emulator's twin of csrc/cuda/hopper.cuh.
//
// Whatever runs in the background is given its worst timing. A box turns to NaN when its load starts, and lands only
// when a thread waits for it. A `wgmma` or a store reads at once, and fails if its tiles change before it has been
// waited for.
#pragma once

#include <deque>
#include <map>
#include <vector>

#include "cuda/launch.cuh"
#include "cuda/swizzle.cuh"
#include "fibers.h"
#include "warpgroup.h"

struct CUtensorMap {
  uint16_t* data;
  mmvto::gpu::Array<int64_t, 4> sizes;
  mmvto::gpu::Array<uint32_t, 4> box;

  int bytes() const { return int(2 * box[0] * box[1] * box[2] * box[3]); }
};

namespace mmvto::gpu {

template <class T>
T first_lanes(T value, int width) {
  emulator::shuffle(reinterpret_cast<uint32_t*>(&value), 1, threadIdx.x % kWarpLanes / width * width);
  return value;
}

inline void fence_for_async_reads() {}

template <int Registers>
void shrink_registers() {}

template <int Registers>
void grow_registers() {}

struct BarrierState {
  int arrivals, missing, expected_bytes = 0, phase = 0;
  std::vector<std::function<int()>> loads = {};  // each lands, and returns its bytes
  emulator::Sleepers sleepers = {};

  void advance() {
    if (missing == 0 && expected_bytes == 0) ++phase, missing = arrivals;
    sleepers.wake();
  }
};

struct Barrier {
  uint64_t unused;

  BarrierState& state() {
    static std::map<uint32_t, BarrierState> states;
    return states[shared_address(this)];
  }

  void start(int arrivals) { state() = {arrivals, arrivals}; }
  void arrive() { arrive_expecting(0); }

  void arrive_for_warp() {
    __syncwarp();
    if (threadIdx.x % kWarpLanes == 0) arrive();
  }

  void arrive_expecting(int bytes) {
    BarrierState& own = state();
    if (own.missing-- == 0) emulator::fail("a barrier gets more arrivals than it expects");
    own.expected_bytes += bytes;
    own.advance();
  }

  void wait(int phase) {
    for (BarrierState& own = state(); (own.phase & 1) == (phase & 1);) {
      if (own.loads.empty()) {
        own.sleepers.sleep();
      } else {
        own.expected_bytes -= own.loads.back()();
        own.loads.pop_back();
        own.advance();
      }
    }
  }
};

inline void meet_named(int number, int threads, bool waits) {
  static struct {
    int arrived;
    emulator::Sleepers sleepers;
  } barriers[16];
  auto& own = barriers[number];
  if (++own.arrived == threads) return own.arrived = 0, own.sleepers.wake();
  if (waits) own.sleepers.sleep();
}

inline void sync_named(int number, int threads) { meet_named(number, threads, true); }
inline void arrive_named(int number, int threads) { meet_named(number, threads, false); }

// With the limits of cuTensorMapEncodeTiled.
inline CUtensorMap describe_boxes(const void* data, const Array<int64_t, 4>& sizes, const Array<uint32_t, 4>& box) {
  const bool is_aligned = reinterpret_cast<uintptr_t>(data) % 16 == 0 && sizes[0] % 8 == 0;
  if (!is_aligned || box[0] != kRowElements || std::max({box[1], box[2], box[3]}) > 256) {
    throw std::runtime_error("CUDA refused a tensor map");
  }
  return {static_cast<uint16_t*>(const_cast<void*>(data)), sizes, box};
}

// Calls `move(in_tile, in_tensor)` for each vector of the box. The second is null outside the tensor.
template <class Move>
void for_each_vector(const void* tile, const CUtensorMap& map, int4 at, Move move) {
  const uint32_t start = shared_address(tile);
  if (start % kSwizzleBytes) emulator::fail("a tile is not aligned to its swizzle");
  for (int vector = 0; vector < map.bytes() / 16; ++vector) {
    const int corner[] = {at.x, at.y, at.z, at.w};
    int64_t offset = 0, stride = 1, rest = vector * 8;
    bool inside = true;
    for (int axis = 0; axis < 4; rest /= map.box[axis], stride *= map.sizes[axis], ++axis) {
      const int64_t index = corner[axis] + rest % map.box[axis];
      inside &= 0 <= index && index < map.sizes[axis], offset += index * stride;
    }
    char* in_tile = static_cast<char*>(const_cast<void*>(tile)) + (emulator::swizzled(start + 16 * vector) - start);
    move(*reinterpret_cast<uint4*>(in_tile), inside ? reinterpret_cast<uint4*>(map.data + offset) : nullptr);
  }
}

inline void load_box(void* tile, const CUtensorMap& map, int4 at, Barrier& landed) {
  memset(tile, 0xff, map.bytes());
  landed.state().loads.push_back([=] {
    for_each_vector(tile, map, at, [](uint4& to, const uint4* from) { to = from ? *from : uint4{}; });
    return map.bytes();
  });
  landed.state().advance();
}

// This thread's tiles, each with a copy.
inline std::map<const void*, std::string>& stored_tiles() {
  static std::map<unsigned, std::map<const void*, std::string>> by_thread;
  return by_thread[threadIdx.x];
}

inline void store_box(const void* tile, const CUtensorMap& map, int4 at) {
  for_each_vector(tile, map, at, [](const uint4& from, uint4* to) { to ? void(*to = from) : void(); });
  stored_tiles().try_emplace(tile, static_cast<const char*>(tile), map.bytes());
}

inline void wait_for_stored_tiles() {
  for (const auto& [tile, copy] : stored_tiles()) {
    if (memcmp(tile, copy.data(), copy.size())) emulator::fail("a tile changed while it was being stored");
  }
  stored_tiles().clear();
}

inline void store_matrices_transposed(void* row, const Operand& parts) {
  const int lane = threadIdx.x % kWarpLanes;
  Array<uint16_t, 8> elements;
  for (int column = 0; column < 8; ++column) {
    Operand theirs = parts;
    emulator::shuffle(theirs.at, 4, 4 * column + lane % 8 / 2);
    elements[column] = uint16_t(theirs[lane / 8] >> lane % 2 * 16);
  }
  store_shared(row, bit_cast<uint4>(elements));
}

template <int Columns>
struct WarpgroupSums {
  Accumulator at[Columns / 8];
  std::deque<std::vector<std::pair<emulator::Wgmma, uint64_t>>> groups;  // in flight; the first lane fills them

  void open_group() { groups.emplace_back(); }
  void close_group() {}
  void pin() {}
  void wait_for_all_but_last_group() { retire_all_but(1); }
  void wait() { retire_all_but(0); }

  template <class T, bool DownA, bool DownB>
  void add(SharedMatrix a, SharedMatrix b) {
    const int first_row = threadIdx.x % kWarpgroupThreads / kWarpLanes * 16;
    const emulator::Wgmma instruction{reinterpret_cast<const char*>(shared_origin()), a.descriptor, b.descriptor, DownA, DownB,
                                      std::is_same_v<T, BFloat16>,         Columns,      first_row};
    if (threadIdx.x % kWarpLanes == 0) groups.back().emplace_back(instruction, instruction.checksum());
    emulator::wgmma(instruction, at[0].at);
  }

  void retire_all_but(size_t count) {
    for (; groups.size() > count; groups.pop_front()) {
      for (const auto& [instruction, checksum] : groups.front()) {
        if (instruction.checksum() != checksum) emulator::fail("a tile changed under a running wgmma");
      }
    }
  }
};

}  // namespace mmvto::gpu
