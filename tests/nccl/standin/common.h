// What every part of the stand-in needs: its settings, a way to wait, and CUDA's error state.
#pragma once

#include <cuda_runtime_api.h>

#include <functional>
#include <mutex>
#include <string>

using Bytes = std::string;
using Lock = std::unique_lock<std::mutex>;

constexpr char GPU_NAME[] = "Stand-in GPU";
constexpr size_t GPU_BYTES = size_t(16) << 30;

int setting(const char* variable, int fallback);
int gpu_count();

// The folder through which the processes of one run meet.
std::string shared_folder();

// The calling thread's device, as cudaSetDevice left it.
int current_device();

// Like the waits of CUDA and NCCL, this goes on through signals.
void wait_until(const std::function<bool()>& ready);

// Set on the threads that run streams.
extern thread_local bool on_gpu;

// Remembers an error for cudaGetLastError, and returns it.
cudaError_t fail(cudaError_t error);

// A fault in a kernel is sticky: the process runs nothing more on its GPUs, and every later call returns the fault.
void raise_fault(cudaError_t error);
cudaError_t fault();

#define TRY(call) \
  if (cudaError_t error = (call)) return fail(error)

// Defines an entry point that cannot fail. The arguments after the signature are its body.
#define CUDA(signature, ...)         \
  extern "C" cudaError_t signature { \
    __VA_ARGS__;                     \
    return cudaSuccess;              \
  }
