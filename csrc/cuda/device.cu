#include <map>
#include <mutex>

#include "cuda/device.h"
#include "cuda/launch.cuh"

namespace mmvto::gpu {
namespace {

// The most that CUDA promises on every GPU with clusters.
constexpr int kPortableClusterBlocks = 8;

// Never launched. Its attributes tell which of the build's architectures the driver picked for a GPU.
__global__ void probe_kernel() {}

DeviceInfo ask_driver(int device) {
  const DeviceGuard guard(device);
  const auto attribute = [&](cudaDeviceAttr which) {
    int value;
    check(cudaDeviceGetAttribute(&value, which, device), "reading the GPU's attributes");
    return value;
  };
  cudaFuncAttributes code;
  check(cudaFuncGetAttributes(&code, probe_kernel), "looking for code that this GPU can run (see CUDAARCHS)");
  // A new GPU may be running an older architecture's PTX, in which the cluster barrier was compiled out.
  const bool clusters = code.ptxVersion >= 90 && attribute(cudaDevAttrClusterLaunch);
  return {attribute(cudaDevAttrMultiProcessorCount), attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor),
          attribute(cudaDevAttrMaxGridDimX), clusters ? kPortableClusterBlocks : 1};
}

}  // namespace

std::vector<int> architectures() {
  std::vector<int> built{__CUDA_ARCH_LIST__};
  for (int& architecture : built) architecture /= 10;
  return built;
}

DeviceInfo describe_device(int device) {
  static std::mutex mutex;
  static std::map<int, DeviceInfo> devices;
  const std::lock_guard lock(mutex);
  auto known = devices.find(device);
  if (known == devices.end()) known = devices.emplace(device, ask_driver(device)).first;
  return known->second;
}

}  // namespace mmvto::gpu
