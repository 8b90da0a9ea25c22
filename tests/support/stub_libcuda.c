// The few calls of the CUDA driver whose answers Triton reads. Nothing is loaded or launched.
#include <stdint.h>

enum { kSuccess = 0 };
enum { kThreadsPerBlock = 1024, kPlenty = 1 << 16 };

static int handle;

int cuCtxGetCurrent(void** context) { return *context = &handle, kSuccess; }
int cuCtxGetDevice(int* device) { return *device = 0, kSuccess; }
int cuDeviceGet(int* device, int ordinal) { return *device = ordinal, kSuccess; }
int cuDeviceGetAttribute(int* value) { return *value = kPlenty, kSuccess; }
int cuDriverGetVersion(int* version) { return *version = 13000, kSuccess; }
int cuModuleLoadData(void** module) { return *module = &handle, kSuccess; }
int cuModuleGetFunction(void** function) { return *function = &handle, kSuccess; }
int cuFuncGetAttribute(int* value) { return *value = kThreadsPerBlock, kSuccess; }

// Host memory passes for the device's.
int cuPointerGetAttribute(uint64_t* on_device, int attribute, uint64_t pointer) {
  return *on_device = pointer, kSuccess;
}

long launches;
int cuLaunchKernelEx(void) { return ++launches, kSuccess; }
