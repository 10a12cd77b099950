// NVML: the devices, and the memory that each process holds on them. Utilisation and power are "not supported".

#include <cstdio>

#include "common.h"
#include "memory_use.h"

// No wheel has nvml.h, so these follow its layout.
enum Result { SUCCESS = 0, INVALID_ARGUMENT = 2, NOT_SUPPORTED = 3, INSUFFICIENT_SIZE = 7 };
struct Memory {
  unsigned long long total, free, used;
};
struct MemoryV2 {
  unsigned version;
  unsigned long long total, reserved, free, used;
};
struct Process {
  unsigned pid;
  unsigned long long bytes;
  unsigned gpu_instance, compute_instance;
};

using Handle = uintptr_t;  // the device's index plus one

extern "C" {

Result nvmlInit() { return SUCCESS; }
Result nvmlInit_v2() { return SUCCESS; }
Result nvmlInitWithFlags() { return SUCCESS; }
Result nvmlShutdown() { return SUCCESS; }
Result nvmlDeviceGetUtilizationRates() { return NOT_SUPPORTED; }
Result nvmlDeviceGetPowerUsage() { return NOT_SUPPORTED; }

Result nvmlDeviceGetCount_v2(unsigned* count) {
  *count = gpu_count();
  return SUCCESS;
}

Result nvmlDeviceGetHandleByIndex_v2(int index, Handle* handle) {
  *handle = index + 1;
  return index < gpu_count() ? SUCCESS : INVALID_ARGUMENT;
}

Result nvmlDeviceGetName(Handle, char* name, unsigned size) {
  snprintf(name, size, "%s", GPU_NAME);
  return SUCCESS;
}

Result nvmlDeviceGetUUID(Handle handle, char* uuid, unsigned size) {
  snprintf(uuid, size, "GPU-00000000-0000-0000-0000-%012lx", handle);
  return SUCCESS;
}

Result nvmlDeviceGetMemoryInfo(Handle handle, Memory* memory) {
  size_t used = bytes_used(handle - 1);
  *memory = {GPU_BYTES, GPU_BYTES - used, used};
  return SUCCESS;
}

Result nvmlDeviceGetMemoryInfo_v2(Handle handle, MemoryV2* memory) {
  size_t used = bytes_used(handle - 1);
  *memory = {memory->version, GPU_BYTES, 0, GPU_BYTES - used, used};
  return SUCCESS;
}

Result nvmlDeviceGetComputeRunningProcesses_v3(Handle handle, unsigned* count, Process* processes) {
  auto held = bytes_by_process(handle - 1);
  bool fits = held.size() <= *count;
  *count = held.size();
  if (!fits) return INSUFFICIENT_SIZE;
  for (auto [pid, bytes] : held) *processes++ = {unsigned(pid), bytes, ~0u, ~0u};
  return SUCCESS;
}

}  // extern "C"
