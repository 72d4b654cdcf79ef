#include "emulator.h"

#include <dlfcn.h>

#include <algorithm>
#include <cassert>
#include <cstring>
#include <memory>
#include <mutex>
#include <random>

#include "fibers.h"

namespace emulator {
namespace {

constexpr unsigned kMostGridSide = 65535;  // of y and z
constexpr size_t kDefaultSharedBytes = 48 * 1024;

struct Warp {
  Barrier barrier{kWarpLanes};
  Instruction instruction = nullptr;
  void* operands[kWarpLanes];
};

struct Block {
  Block(const Configuration& c, int index, int rank)
      : index(index % c.grid.x, index / c.grid.x % c.grid.y, index / c.grid.x / c.grid.y),
        rank(rank),
        barrier(c.threads),
        warps(c.threads / kWarpLanes),
        shared_bytes(c.shared_bytes),
        shared(memset(aligned_alloc(128, (shared_bytes + 127) / 128 * 128), 0xff, shared_bytes), free) {}

  dim3 index;
  int rank;
  Barrier barrier;
  std::vector<Warp> warps;
  size_t shared_bytes;
  std::unique_ptr<void, void (*)(void*)> shared;
};

struct Thread {
  unsigned index;
  Block* block;
  Warp* warp;
  CopiesInFlight* copies;
};

// Of the cluster that is running.
Barrier* cluster_barrier;
int cluster_blocks;
Thread *threads, *own;
Counts* launch_counts;

std::mutex shared_variables_mutex;
std::vector<const SharedVariable*> shared_variables;

bool accepts(const Gpu& gpu, const void* kernel, const Configuration& c) {
  const size_t granted = machine.granted_shared_bytes[{machine.current_device, kernel}];
  return std::min({c.grid.x, c.grid.y, c.grid.z}) >= 1 && c.grid.x <= unsigned(gpu.most_grid_blocks) &&
         std::max(c.grid.y, c.grid.z) <= kMostGridSide && c.threads <= gpu.most_block_threads &&
         c.grid.x % c.cluster_blocks == 0 && c.cluster_blocks <= (gpu.has_clusters ? kMostClusterBlocks : 1) &&
         c.shared_bytes <= (granted ? granted : kDefaultSharedBytes);
}

// The first block of each cluster that is to run, in order.
std::vector<int> schedule(int blocks, int cluster_blocks) {
  std::vector<int> firsts;
  for (int first = 0; first < blocks; first += cluster_blocks) {
    const int from_edge = std::min(first, blocks - cluster_blocks - first);
    if (machine.edge_blocks < 0 || from_edge < machine.edge_blocks) firsts.push_back(first);
  }
  if (machine.order == Order::descending) std::reverse(firsts.begin(), firsts.end());
  if (machine.order == Order::shuffled) std::shuffle(firsts.begin(), firsts.end(), std::mt19937(blocks));
  return firsts;
}

// A block's shared memory dies with it, while the rest of its cluster may still run.
void leave_block() {
  if (own->copies->count > 0) fail("a thread exits with a copy in flight");
  sync_block();
  if (threadIdx.x > 0) return;
  const std::lock_guard lock(shared_variables_mutex);
  for (const SharedVariable* variable : shared_variables) variable->poison(cluster_rank());
}

void run_cluster(const Configuration& c, int first, const std::function<void()>& body) {
  Barrier barrier(c.threads * c.cluster_blocks);
  std::vector<Block> blocks;
  blocks.reserve(c.cluster_blocks);
  std::vector<Thread> members;
  for (int rank = 0; rank < c.cluster_blocks; ++rank) {
    Block& block = blocks.emplace_back(c, first + rank, rank);
    for (int index = 0; index < c.threads; ++index) {
      members.push_back({unsigned(index), &block, &block.warps[index / kWarpLanes], nullptr});
    }
  }
  cluster_barrier = &barrier, cluster_blocks = c.cluster_blocks, threads = members.data();
  on_resume = [](int index) { own = &threads[index], threadIdx.x = own->index, blockIdx = own->block->index; };
  run_fibers(int(members.size()), [&](int) {
    CopiesInFlight copies;
    own->copies = &copies;
    body();
    leave_block();
  });
}

}  // namespace

bool launch(const void* kernel, const Configuration& c, std::function<void()> body) {
  if (!accepts(machine.gpus[machine.current_device], kernel, c)) return false;
  assert(c.threads % kWarpLanes == 0);
  Dl_info symbol;
  dladdr(kernel, &symbol);
  const int blocks = c.grid.x * c.grid.y * c.grid.z;
  machine.launches.push_back({symbol.dli_sname, blocks, c.cluster_blocks, machine.current_device, c.stream, {}});
  launch_counts = &machine.launches.back().counts;
  for (const int first : schedule(blocks, c.cluster_blocks)) run_cluster(c, first, body);
  return true;
}

int cluster_rank() { return own->block->rank; }
void sync_block() { own->block->barrier.wait(); }
void sync_cluster() { cluster_barrier->wait(); }
Counts& counts() { return *launch_counts; }
CopiesInFlight& copies_in_flight() { return *own->copies; }

void run_in_warp(Instruction instruction, void* operands) {
  Warp& warp = *own->warp;
  if (warp.instruction && warp.instruction != instruction) fail("the lanes of a warp are at different instructions");
  warp.instruction = instruction;
  warp.operands[threadIdx.x % kWarpLanes] = operands;
  if (warp.barrier.lacks_only_one()) instruction(warp.operands), warp.instruction = nullptr;
  warp.barrier.meet();
}

void* dynamic_shared(size_t bytes) {
  if (bytes > own->block->shared_bytes) fail("the launch asked for too little shared memory");
  return own->block->shared.get();
}

SharedVariable::SharedVariable(size_t bytes) : bytes_(bytes) {
  for (int rank = 0; rank < kMostClusterBlocks; ++rank) copies_[rank] = operator new(bytes), poison(rank);
  const std::lock_guard lock(shared_variables_mutex);
  shared_variables.push_back(this);
}

void* SharedVariable::of(int rank) const {
  assert(rank < cluster_blocks);
  return copies_[rank];
}

void SharedVariable::poison(int rank) const { memset(copies_[rank], 0xff, bytes_); }

}  // namespace emulator
