#include "common.h"

#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <utility>

thread_local bool on_gpu = false;

int setting(const char* variable, int fallback) {
  const char* value = getenv(variable);
  return value ? atoi(value) : fallback;
}

int gpu_count() { return setting("STANDIN_GPUS", 4); }

std::string shared_folder() { return getenv("STANDIN_DIR"); }

void wait_until(const std::function<bool()>& ready) {
  // A real host keeps a core busy while it waits. Here that is optional, since it slows everything else.
  bool spin = !on_gpu && setting("STANDIN_SPIN", 0);
  for (int microseconds = 50; !ready(); microseconds = std::min(2 * microseconds, 4000))
    if (!spin) usleep(microseconds);
}

static thread_local cudaError_t last_error = cudaSuccess;
static std::atomic<cudaError_t> sticky_error{cudaSuccess};

cudaError_t fail(cudaError_t error) { return last_error = error; }
void raise_fault(cudaError_t error) { sticky_error = error; }
cudaError_t fault() { return sticky_error; }

extern "C" cudaError_t cudaPeekAtLastError() { return last_error; }
extern "C" cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }
