// Kernel launches are counted, and do nothing. Two kernels are the exception, so that a test can make a GPU slow or
// make it fault with the same line that does so on a real one.

#include <unistd.h>

#include <cstring>
#include <map>

#include "graphs.h"
#include "streams.h"

namespace {

using Arguments = void**;
using Kernel = Task (*)(Arguments);

// torch.cuda._sleep(cycles), on a GPU of 1 GHz.
Task spin(Arguments arguments) {
  return [cycles = *(int64_t*)arguments[0]] { std::this_thread::sleep_for(std::chrono::nanoseconds(cycles)); };
}

// torch._assert_async(flag), for a tensor of one bool. torch's own asserts, which have a message, always pass, since
// what they check was never computed.
Task assert_true(Arguments arguments) {
  return [flag = *(const bool**)arguments[0], has_message = *(const char*)arguments[1] != 0] {
    if (!has_message && !*flag) raise_fault(cudaErrorAssert);
  };
}

// By the address of the host's stub. Filled while libraries load, which may be before this file's own statics are.
std::map<const void*, Kernel>& modelled() {
  static auto& kernels = *new std::map<const void*, Kernel>;
  return kernels;
}

std::atomic<long> launches{0};

// What <<<...>>> holds, between the call and the stub that it calls.
thread_local cudaStream_t configured_stream;

}  // namespace

// For tests: how many kernels this process has launched, not counting those of NCCL and cuBLAS.
extern "C" long standin_kernel_launches() { return launches; }

extern "C" void __cudaRegisterFunction(void**, const char* stub, char*, const char* mangled_name) {
  if (strstr(mangled_name, "spin_kernel")) modelled()[stub] = spin;
  if (strstr(mangled_name, "_assert_async_cuda_kernelIb")) modelled()[stub] = assert_true;
}

extern "C" cudaError_t cudaLaunchKernel(const void* stub, dim3, dim3, Arguments arguments, size_t,
                                        cudaStream_t stream) {
  TRY(fault());
  launches++;
  stream = resolve(stream);
  Capture* capture = stream->capture;
  if (capture && capture->invalidated) return fail(cudaErrorStreamCaptureInvalidated);
  if (auto kernel = modelled().find(stub); kernel != modelled().end())
    stream->push(kernel->second(arguments));
  else if (capture)
    stream->push([] {});  // torch warns about a graph with no nodes
  return !capture && setting("CUDA_LAUNCH_BLOCKING", 0) ? cudaStreamSynchronize(stream) : cudaSuccess;
}

extern "C" cudaError_t __cudaLaunchKernel(const void* stub, dim3 grid, dim3 block, Arguments arguments, size_t shared,
                                          cudaStream_t stream) {
  return cudaLaunchKernel(stub, grid, block, arguments, shared, stream);
}

extern "C" cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void* stub, Arguments arguments) {
  return cudaLaunchKernel(stub, config->gridDim, config->blockDim, arguments, 0, config->stream);
}

CUDA(__cudaGetKernel(const void** kernel, const void* stub), *kernel = stub)
CUDA(__cudaPushCallConfiguration(dim3, dim3, size_t, cudaStream_t stream), configured_stream = stream)
CUDA(__cudaPopCallConfiguration(dim3*, dim3*, size_t*, cudaStream_t* stream), *stream = configured_stream)
CUDA(cudaFuncSetAttribute(const void*, cudaFuncAttribute, int))
CUDA(cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void*), *attributes = {},
     attributes->maxThreadsPerBlock = 1024, attributes->ptxVersion = attributes->binaryVersion = 80)
CUDA(cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, const void*, int, size_t, unsigned),
     *blocks = 1)
