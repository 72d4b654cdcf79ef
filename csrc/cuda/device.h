// What a launcher needs to know of the GPU, and where the caller wants the work to run. Needs no CUDA header.
#pragma once

#include <cstdint>
#include <vector>

namespace mmvto::gpu {

// The architectures that the kernels were built for, such as 90.
std::vector<int> architectures();

struct DeviceInfo {
  int multiprocessors;
  int multiprocessor_shared_bytes;
  int most_grid_blocks;
  int most_cluster_blocks;  // 1 if the GPU, or the code that was built for it, has no clusters
};

// Asks the driver once for each device.
DeviceInfo describe_device(int device);

struct Queue {
  int device;
  uintptr_t stream;  // a cudaStream_t of that device
};

}  // namespace mmvto::gpu
