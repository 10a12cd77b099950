// The devices, their properties, and the little of the driver API that torch needs.

#include <dlfcn.h>

#include <atomic>
#include <cstring>

#include "common.h"

static thread_local int current = 0;
static std::atomic<bool> has_context[64];

int current_device() { return current; }

extern "C" cudaError_t cudaSetDevice(int device) {
  if (device < 0 || device >= gpu_count()) return fail(cudaErrorInvalidDevice);
  has_context[current = device] = true;
  return cudaSuccess;
}

extern "C" cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  cudaDeviceProp& p = *properties = {};
  strcpy(p.name, GPU_NAME);
  p.uuid.bytes[15] = device + 1;
  p.major = 8;
  p.totalGlobalMem = GPU_BYTES;
  p.multiProcessorCount = 108;
  p.warpSize = 32;
  p.maxThreadsPerBlock = 1024;
  p.maxThreadsPerMultiProcessor = 2048;
  p.sharedMemPerBlock = 48 << 10;
  for (int i = 0; i < 3; i++) p.maxThreadsDim[i] = 1024, p.maxGridSize[i] = 65535;
  return cudaSuccess;
}

CUDA(cudaDriverGetVersion(int* version), *version = CUDART_VERSION)
CUDA(cudaRuntimeGetVersion(int* version), *version = CUDART_VERSION)
CUDA(cudaGetDeviceCount(int* count), *count = gpu_count())
CUDA(cudaGetDevice(int* device), *device = current)
CUDA(cudaDeviceCanAccessPeer(int* can, int, int), *can = 0)
CUDA(cudaDeviceGetAttribute(int* value, cudaDeviceAttr, int), *value = 0)
CUDA(cudaDeviceGetStreamPriorityRange(int* least, int* greatest), *least = 0, *greatest = -3)

CUDA(cuDevicePrimaryCtxGetState(int device, unsigned* flags, int* active), *flags = 0, *active = has_context[device])
CUDA(cuCtxGetCurrent(void** context), *context = &has_context[current])

static int unsupported() { return cudaErrorNotSupported; }

// torch looks up every driver function that it may ever need, and insists on finding each.
extern "C" cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned, unsigned long long,
                                                        cudaDriverEntryPointQueryResult* result) {
  *function = dlsym(RTLD_DEFAULT, name);
  if (!*function) *function = (void*)unsupported;
  if (result) *result = cudaDriverEntryPointSuccess;
  return cudaSuccess;
}
