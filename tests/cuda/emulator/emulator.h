// Runs CUDA kernels on the host, with a thread (see fibers.h) for each CUDA thread, so that sanitizers can watch them.
//
// The blocks of a cluster run together, and clusters run one after another in a chosen order. So a race within a
// cluster is one that TSan reports, and a dependence between clusters shows as a result that changes with the order.
// Not modelled: time, caches, and the fusing of multiplies with adds.
//
// The emulator's own .cpp files are compiled without a sanitizer. What a kernel does to memory is in the headers.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <vector>

struct dim3 {
  constexpr dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
  unsigned x, y, z;
};

struct alignas(16) uint4 {
  unsigned x, y, z, w;
};

inline dim3 threadIdx, blockIdx;

namespace emulator {

struct Gpu {
  int multiprocessors, most_grid_blocks, most_block_threads;
  bool has_clusters;
  int code_architecture;  // of the code that the driver would pick
  int multiprocessor_shared_bytes;

  int most_block_shared_bytes() const { return multiprocessor_shared_bytes - 1024; }
};

enum class Order : int { ascending, descending, shuffled };

// Of whole warps' instructions.
struct Counts {
  int64_t mmas = 0, shared_accesses = 0, bank_conflicts = 0;
};

struct Launch {
  std::string kernel;  // mangled
  int blocks, cluster_blocks, device;
  int64_t stream;
  Counts counts;
};

struct Machine {
  std::vector<Gpu> gpus;
  int current_device = 0;
  std::map<std::pair<int, const void*>, size_t> granted_shared_bytes;  // by device and kernel
  Order order = Order::ascending;
  int edge_blocks = -1;  // unless negative, only this many at each end of a grid run
  std::vector<Launch> launches;
};

inline Machine machine;

constexpr int kWarpLanes = 32, kMostClusterBlocks = 8;

struct Configuration {
  dim3 grid;
  int threads, cluster_blocks;
  size_t shared_bytes;
  int64_t stream;
};

// Returns false for a launch that the current GPU would refuse.
bool launch(const void* kernel, const Configuration& configuration, std::function<void()> body);

// The rest is for a running kernel.

int cluster_rank();
void sync_block();
void sync_cluster();
Counts& counts();

// Every lane of the warp must come with the same `instruction`, which then runs once, on all their operands. As on a
// GPU, this orders no memory accesses.
using Instruction = void (*)(void* const* operands);
void run_in_warp(Instruction instruction, void* operands);

// One variable in shared memory. Each block's copy is an allocation of its own, and is NaN when the block starts.
class SharedVariable {
 public:
  explicit SharedVariable(size_t bytes);
  void* of(int rank) const;
  void poison(int rank) const;

 private:
  size_t bytes_;
  void* copies_[kMostClusterBlocks];
};

// What the launch asked for, which must be at least `bytes`. It too is an allocation of its own, and starts as NaN.
void* dynamic_shared(size_t bytes);

// The asynchronous copies that a thread has started and not yet waited for. It may not exit with any.
struct CopiesInFlight {
  struct Copy {
    uint4 data;
    uint4* to;
  } copies[64];
  int count = 0;
};
CopiesInFlight& copies_in_flight();

}  // namespace emulator
