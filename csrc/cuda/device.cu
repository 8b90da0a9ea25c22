// Finds out whether this build can run on a device, without launching anything.
#include "cuda/device.cuh"

namespace fastfuzzy::cuda {
namespace {

__global__ void probe() {}

std::string version_name(int version) {
  return std::to_string(version / 1000) + "." + std::to_string(version % 1000 / 10);
}

}  // namespace

std::string runtime_version() { return version_name(CUDART_VERSION); }

std::string problem(int device) {
  int driver = 0;
  if (cudaDriverGetVersion(&driver) != cudaSuccess || driver == 0) {
    return "no NVIDIA driver is loaded. Install one, and check it with nvidia-smi";
  }
  if (driver / 1000 < CUDART_VERSION / 1000) {
    return "the driver supports CUDA " + version_name(driver) +
           " but the kernels were built with " + runtime_version() +
           ". Update the driver, or reinstall fastfuzzy with an older nvcc";
  }
  try {
    const DeviceGuard guard(device);
    cudaFuncAttributes attributes;
    check(cudaFuncGetAttributes(&attributes, probe));
  } catch (const std::runtime_error& error) {
    return std::string("its kernels do not load on this GPU (") + error.what() +
           "). Reinstall fastfuzzy with the GPU's compute capability in TORCH_CUDA_ARCH_LIST";
  }
  return "";
}

}  // namespace fastfuzzy::cuda
