// Just enough of CUDA to run the real kernels on the CPU: one std::thread for each thread of a
// block, one block after another. It checks indexing, alignment and barriers. It says nothing about
// streams, races between blocks, the GPU's own maths functions or speed.
#pragma once

#include <barrier>
#include <cstdlib>
#include <deque>
#include <thread>
#include <vector>

#define __global__
#define __grid_constant__
#define __launch_bounds__(...)
#define __shared__ static
#define CUDART_VERSION 13000

struct dim3 {
  unsigned x;
  dim3(unsigned count = 1) : x(count) {}
};
struct alignas(16) uint4 {
  unsigned x, y, z, w;
};

inline thread_local dim3 threadIdx, blockIdx;

namespace shim {

struct Warp {
  std::barrier<> barrier{32};
  int words[2][32];  // alternated, so that one barrier a shuffle is enough
};

struct Block {
  std::barrier<> barrier;
  std::deque<Warp> warps;
  explicit Block(int threads) : barrier(threads), warps(threads / 32) {}
};

inline thread_local Block* block;
inline thread_local unsigned shuffles;
inline thread_local int current_device;

// Tests stage a driver or a card through the environment.
inline int setting(const char* name, int otherwise) {
  const char* value = std::getenv(name);
  return value ? std::atoi(value) : otherwise;
}

}  // namespace shim

inline void __syncthreads() { shim::block->barrier.arrive_and_wait(); }

inline int __shfl_down_sync(unsigned, int word, int distance) {
  shim::Warp& warp = shim::block->warps[threadIdx.x / 32];
  int* words = warp.words[shim::shuffles++ % 2];
  const int lane = threadIdx.x % 32;
  words[lane] = word;
  warp.barrier.arrive_and_wait();
  return words[lane + distance < 32 ? lane + distance : lane];
}

inline void __stcs(uint4* target, uint4 value) { *target = value; }

enum cudaError_t {
  cudaSuccess,
  cudaErrorInvalidConfiguration,
  cudaErrorInvalidDevice,
  cudaErrorNoKernelImageForDevice
};
using cudaStream_t = void*;
struct cudaFuncAttributes {};
struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  cudaStream_t stream;
};

inline const char* cudaGetErrorString(cudaError_t error) {
  const char* names[] = {"no error", "invalid configuration", "invalid device", "no kernel image"};
  return names[error];
}
inline cudaError_t cudaGetLastError() { return cudaSuccess; }
inline cudaError_t cudaGetDevice(int* device) {
  return *device = shim::current_device, cudaSuccess;
}
inline cudaError_t cudaSetDevice(int device) {
  if (device >= shim::setting("SHIM_DEVICES", 2)) return cudaErrorInvalidDevice;
  return shim::current_device = device, cudaSuccess;
}
inline cudaError_t cudaDriverGetVersion(int* version) {
  return *version = shim::setting("SHIM_DRIVER_VERSION", CUDART_VERSION), cudaSuccess;
}
inline cudaError_t cudaFuncGetAttributes(cudaFuncAttributes*, void (*)()) {
  return shim::setting("SHIM_HAS_CODE", 1) ? cudaSuccess : cudaErrorNoKernelImageForDevice;
}

template <class... Parameters, class... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                               const Arguments&... arguments) {
  // Tests number each stream as its device, so a launch on the wrong device fails, as on a GPU.
  if (config->gridDim.x == 0 || reinterpret_cast<long>(config->stream) != shim::current_device) {
    return cudaErrorInvalidConfiguration;
  }
  shim::Block block(config->blockDim.x);
  std::vector<std::jthread> threads;
  for (unsigned thread = 0; thread < config->blockDim.x; ++thread) {
    threads.emplace_back([&, thread] {
      threadIdx.x = thread;
      shim::block = &block;
      for (blockIdx.x = 0; blockIdx.x < config->gridDim.x; ++blockIdx.x) {
        if (blockIdx.x) __syncthreads();
        kernel(arguments...);
      }
    });
  }
  return cudaSuccess;
}
