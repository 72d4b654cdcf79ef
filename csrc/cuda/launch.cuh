// Checked launches on the caller's device and stream. Nothing here allocates or waits, so a CUDA graph can capture it.
#pragma once

#include <cuda_runtime.h>

#include <algorithm>
#include <stdexcept>
#include <string>

#include "cuda/device.h"

namespace mmvto::gpu {

inline void check(cudaError_t status, const char* doing) {
  if (status == cudaSuccess) return;
  throw std::runtime_error(std::string("CUDA failed while ") + doing + ": " + cudaGetErrorString(status));
}

// Makes a device current until the end of the scope.
class DeviceGuard {
 public:
  explicit DeviceGuard(int device) : device_(device) {
    check(cudaGetDevice(&previous_), "reading the current device");
    if (previous_ != device_) check(cudaSetDevice(device_), "switching to the tensors' device");
  }
  DeviceGuard(const DeviceGuard&) = delete;
  DeviceGuard& operator=(const DeviceGuard&) = delete;
  ~DeviceGuard() {
    if (previous_ != device_) cudaSetDevice(previous_);  // a destructor cannot throw
  }

 private:
  int device_, previous_;
};

struct Grid {
  int64_t blocks;
  int threads;
  int cluster_blocks = 1;  // divides `blocks`
  int shared_bytes = 0;    // behind `dynamic_shared`
  struct {
    int x, y;
  } plane = {};  // if given, the grid is `blocks` such planes of blocks, along z
};

class Launcher {
 public:
  explicit Launcher(const Queue& queue)
      : guard_(queue.device),
        device_info_(describe_device(queue.device)),
        stream_(reinterpret_cast<cudaStream_t>(queue.stream)) {}

  const DeviceInfo& device_info() const { return device_info_; }

  // A grid that is too long goes out in parts, so a kernel's first parameter is the number to add to blockIdx.x, or to
  // blockIdx.z in a grid of planes.
  template <class... Parameters, class... Arguments>
  void launch(const char* doing, void (*kernel)(int64_t, Parameters...), Grid grid,
              const Arguments&... arguments) const {
    if (grid.shared_bytes > kDefaultSharedBytes) {
      check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, grid.shared_bytes), doing);
    }
    cudaLaunchAttribute cluster{};
    cluster.id = cudaLaunchAttributeClusterDimension;
    cluster.val.clusterDim = {unsigned(grid.cluster_blocks), 1, 1};
    cudaLaunchConfig_t config{};
    config.blockDim = dim3(grid.threads);
    config.dynamicSmemBytes = grid.shared_bytes;
    config.stream = stream_;
    config.attrs = &cluster;
    config.numAttrs = grid.cluster_blocks > 1;
    const bool planes = grid.plane.x > 0;
    const int most = planes ? std::min(device_info_.most_grid_blocks, kMostPlanes) : device_info_.most_grid_blocks;
    const int64_t part = most / grid.cluster_blocks * grid.cluster_blocks;
    for (int64_t first_block = 0; first_block < grid.blocks; first_block += part) {
      const auto length = unsigned(std::min(part, grid.blocks - first_block));
      config.gridDim = planes ? dim3(grid.plane.x, grid.plane.y, length) : dim3(length);
      check(cudaLaunchKernelEx(&config, kernel, first_block, arguments...), doing);
    }
  }

 private:
  static constexpr int kDefaultSharedBytes = 48 * 1024;  // a kernel must ask for more, on each device
  static constexpr int kMostPlanes = 65535;

  DeviceGuard guard_;
  DeviceInfo device_info_;
  cudaStream_t stream_;
};

}  // namespace mmvto::gpu
