// The part of CUDA's language and runtime API that csrc/ uses, on the emulator.
#pragma once

#include <algorithm>

#include "emulator.h"

#define __global__
#define __device__
#define __forceinline__ inline
#define __grid_constant__
#define __launch_bounds__(...)
#define __CUDA_ARCH_LIST__ 900

using std::max;
using std::min;

using uint3 = dim3;

struct alignas(8) float2 {
  float x, y;
};

struct alignas(16) int4 {
  int x, y, z, w;
};

inline void __syncthreads() { emulator::sync_block(); }
inline void __syncwarp() {
  emulator::run_in_warp([](void* const*) {}, nullptr);
}
inline int __ffs(int value) { return __builtin_ffs(value); }

// Blocks take turns, so this need not be atomic. TSan objects if two threads of one block add to one sum unordered.
inline void atomicAdd(float* sum, float value) { *sum += value; }

template <class T>
T __ldg(const T* address) {
  return *address;
}

template <class T>
T __ldcs(const T* address) {
  return *address;
}

enum cudaError_t { cudaSuccess, cudaErrorInvalidConfiguration, cudaErrorInvalidDevice, cudaErrorInvalidValue };
enum cudaDeviceAttr {
  cudaDevAttrMultiProcessorCount,
  cudaDevAttrMaxGridDimX,
  cudaDevAttrClusterLaunch,
  cudaDevAttrMaxSharedMemoryPerMultiprocessor
};
enum cudaFuncAttribute { cudaFuncAttributeMaxDynamicSharedMemorySize };
enum cudaLaunchAttributeID { cudaLaunchAttributeClusterDimension = 4 };
using cudaStream_t = struct Stream*;

struct cudaFuncAttributes {
  int ptxVersion;
};

struct cudaLaunchAttribute {
  cudaLaunchAttributeID id;
  union {
    struct {
      unsigned x, y, z;
    } clusterDim;
  } val;
};

struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  size_t dynamicSmemBytes;
  cudaStream_t stream;
  cudaLaunchAttribute* attrs;
  unsigned numAttrs;
};

inline const char* cudaGetErrorString(cudaError_t error) {
  const char* const strings[] = {"no error", "invalid configuration argument", "invalid device ordinal",
                                 "invalid argument"};
  return strings[error];
}

inline cudaError_t cudaGetDevice(int* device) {
  *device = emulator::machine.current_device;
  return cudaSuccess;
}

inline cudaError_t cudaSetDevice(int device) {
  if (size_t(device) >= emulator::machine.gpus.size()) return cudaErrorInvalidDevice;
  emulator::machine.current_device = device;
  return cudaSuccess;
}

inline cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr which, int device) {
  const emulator::Gpu& gpu = emulator::machine.gpus.at(device);
  const int values[] = {gpu.multiprocessors, gpu.most_grid_blocks, gpu.has_clusters, gpu.multiprocessor_shared_bytes};
  *value = values[which];
  return cudaSuccess;
}

template <class Kernel>
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, Kernel*) {
  attributes->ptxVersion = emulator::machine.gpus[emulator::machine.current_device].code_architecture;
  return cudaSuccess;
}

template <class Kernel>
cudaError_t cudaFuncSetAttribute(Kernel* kernel, cudaFuncAttribute, int shared_bytes) {
  emulator::Machine& machine = emulator::machine;
  if (shared_bytes > machine.gpus[machine.current_device].most_block_shared_bytes()) return cudaErrorInvalidValue;
  machine.granted_shared_bytes[{machine.current_device, reinterpret_cast<const void*>(kernel)}] = shared_bytes;
  return cudaSuccess;
}

template <class... Parameters, class... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                               Arguments&&... arguments) {
  const bool clustered = config->numAttrs > 0 && config->attrs->id == cudaLaunchAttributeClusterDimension;
  const emulator::Configuration configuration{config->gridDim, int(config->blockDim.x),
                                              clustered ? int(config->attrs->val.clusterDim.x) : 1,
                                              config->dynamicSmemBytes, reinterpret_cast<int64_t>(config->stream)};
  const bool accepted =
      emulator::launch(reinterpret_cast<const void*>(kernel), configuration, [&] { kernel(arguments...); });
  return accepted ? cudaSuccess : cudaErrorInvalidConfiguration;
}
