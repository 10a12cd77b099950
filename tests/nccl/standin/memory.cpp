// Device memory is host memory. What is modelled is which copies block the host, and how much each process holds.

#include "memory_use.h"

#include <signal.h>
#include <unistd.h>

#include <cstring>
#include <filesystem>
#include <fstream>

#include "graphs.h"
#include "streams.h"

namespace {

struct Block {
  size_t bytes;
  int device;
};
constexpr int PINNED = -1;  // in place of a device

struct Blocks {
  std::mutex mutex;
  std::map<const char*, Block> by_address;
  std::map<int, size_t> bytes_by_device;
}& blocks = *new Blocks;

std::string usage_folder(int device) { return shared_folder() + "/memory." + std::to_string(device); }

// Leaves this process's total where NVML can read it from another one.
void account(int device, long bytes) {
  if (device == PINNED) return;
  std::error_code ignored;
  std::filesystem::create_directory(usage_folder(device), ignored);
  std::ofstream(usage_folder(device) + "/" + std::to_string(getpid())) << (blocks.bytes_by_device[device] += bytes);
}

cudaError_t allocate(void** pointer, size_t bytes, int device) {
  TRY(fault());
  TRY(refuse_during_capture());
  if (bytes > GPU_BYTES) return fail(cudaErrorMemoryAllocation);
  *pointer = aligned_alloc(512, (bytes + 511) / 512 * 512);
  Lock lock(blocks.mutex);
  blocks.by_address[(char*)*pointer] = {bytes, device};
  account(device, bytes);
  return cudaSuccess;
}

// Freeing waits for everything that is queued on the device.
cudaError_t release(void* pointer) {
  if (!pointer) return cudaSuccess;
  TRY(refuse_during_capture());
  wait_for_device(current_device());
  Lock lock(blocks.mutex);
  auto known = blocks.by_address.extract((char*)pointer);
  if (!known) return fail(cudaErrorInvalidValue);
  account(known.mapped().device, -known.mapped().bytes);
  free(pointer);
  return cudaSuccess;
}

bool is_pinned(const void* pointer) {
  Lock lock(blocks.mutex);
  auto after = blocks.by_address.upper_bound((const char*)pointer);
  if (after == blocks.by_address.begin()) return false;
  auto& [start, block] = *--after;
  return block.device == PINNED && pointer < start + block.bytes;
}

std::atomic<long> copies{0};

}  // namespace

// For tests: how many copies this process has queued.
extern "C" long standin_copies() { return copies; }

std::map<int, size_t> bytes_by_process(int device) {
  std::map<int, size_t> held;
  std::error_code ignored;
  for (auto& file : std::filesystem::directory_iterator(usage_folder(device), ignored)) {
    int pid = std::stoi(file.path().filename());
    if (kill(pid, 0) == 0) std::ifstream(file.path()) >> held[pid];
  }
  return held;
}

size_t bytes_used(int device) {
  size_t total = 0;
  for (auto [pid, bytes] : bytes_by_process(device)) total += bytes;
  return total;
}

extern "C" cudaError_t cudaMalloc(void** pointer, size_t bytes) {
  cudaSetDevice(current_device());  // makes the context
  return allocate(pointer, bytes, current_device());
}

extern "C" cudaError_t cudaHostAlloc(void** pointer, size_t n, unsigned) { return allocate(pointer, n, PINNED); }
extern "C" cudaError_t cudaFree(void* pointer) { return release(pointer); }
extern "C" cudaError_t cudaFreeHost(void* pointer) { return release(pointer); }

CUDA(cudaMemGetInfo(size_t* available, size_t* total), *total = GPU_BYTES,
     *available = GPU_BYTES - bytes_used(current_device()))
CUDA(cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* pointer), *attributes = {},
     attributes->type = is_pinned(pointer) ? cudaMemoryTypeHost : cudaMemoryTypeUnregistered)
CUDA(cudaMemsetAsync(void* to, int value, size_t n, cudaStream_t s), resolve(s)->push([=] { memset(to, value, n); }))

// Pageable memory is read before the call returns, and a copy into it blocks the host.
extern "C" cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t n, cudaMemcpyKind kind, cudaStream_t stream) {
  TRY(fault());
  copies++;
  if (kind == cudaMemcpyHostToDevice && !is_pinned(from))
    resolve(stream)->push([to, staged = Bytes((const char*)from, n)] { staged.copy((char*)to, staged.size()); });
  else
    resolve(stream)->push([=] { memmove(to, from, n); });
  return kind == cudaMemcpyDeviceToHost && !is_pinned(to) ? cudaStreamSynchronize(stream) : cudaSuccess;
}

extern "C" cudaError_t cudaMemcpy(void* to, const void* from, size_t n, cudaMemcpyKind kind) {
  TRY(cudaMemcpyAsync(to, from, n, kind, nullptr));
  return cudaStreamSynchronize(nullptr);
}

extern "C" cudaError_t cudaMemcpyPeerAsync(void* to, int, const void* from, int, size_t n, cudaStream_t stream) {
  return cudaMemcpyAsync(to, from, n, cudaMemcpyDeviceToDevice, stream);
}
