// Launches on the tensor's device and torch's stream, with every call checked.
#pragma once

#include <cuda_runtime.h>

#include <stdexcept>

#include "cuda/kernels.h"

namespace fastfuzzy::cuda {

constexpr int kThreads = 256;

inline void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  cudaGetLastError();
  throw std::runtime_error(std::string("fastfuzzy: CUDA error: ") + cudaGetErrorString(status));
}

class DeviceGuard {
 public:
  explicit DeviceGuard(int device) : device_(device) {
    check(cudaGetDevice(&previous_));
    if (previous_ != device_) check(cudaSetDevice(device_));
  }
  ~DeviceGuard() {
    if (previous_ != device_) cudaSetDevice(previous_);
  }
  DeviceGuard(const DeviceGuard&) = delete;

 private:
  int device_, previous_ = 0;
};

template <class... Parameters, class... Arguments>
void launch(void (*kernel)(Parameters...), Index blocks, const Queue& queue,
            const Arguments&... arguments) {
  if (blocks > 0x7fffffff) throw std::runtime_error("fastfuzzy: too many rows for one launch");
  const DeviceGuard guard(queue.device);
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(static_cast<unsigned>(blocks));
  config.blockDim = dim3(kThreads);
  config.stream = reinterpret_cast<cudaStream_t>(queue.stream);
  check(cudaLaunchKernelEx(&config, kernel, arguments...));
}

}  // namespace fastfuzzy::cuda
