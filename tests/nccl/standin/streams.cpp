#include "streams.h"

#include <map>
#include <thread>

#include "graphs.h"

// Never destroyed, since torch's threads outlive main().
static struct Streams {
  std::mutex mutex;
  std::vector<cudaStream_t> all;
  std::map<int, cudaStream_t> default_by_device;
}& streams = *new Streams;

void CUstream_st::push(Task task) {
  if (Capture* ongoing = capture) return ongoing->add(std::move(task));
  Lock lock(mutex);
  queue.push_back(std::move(task));
  if (issued++ == 0) std::thread([this] { work(); }).detach();
  wake.notify_one();
}

void CUstream_st::work() {
  on_gpu = true;
  for (;; done++) {
    Lock lock(mutex);
    wake.wait(lock, [this] { return !queue.empty(); });
    Task task = std::move(queue.front());
    queue.pop_front();
    lock.unlock();
    if (!fault()) task();
  }
}

void Position::wait() const {
  wait_until([this] { return reached() || fault(); });
}

cudaStream_t resolve(cudaStream_t stream) {
  if (uintptr_t(stream) > uintptr_t(cudaStreamPerThread)) return stream;
  Lock lock(streams.mutex);
  cudaStream_t& known = streams.default_by_device[current_device()];
  if (!known) streams.all.push_back(known = new CUstream_st(current_device()));
  return known;
}

Position end_of(cudaStream_t stream) {
  stream = resolve(stream);
  return {stream, stream->issued};
}

void wait_for_device(int device) {
  std::vector<Position> ends;
  Lock lock(streams.mutex);
  for (cudaStream_t stream : streams.all)
    if (stream->device == device) ends.push_back({stream, stream->issued});
  lock.unlock();
  for (const Position& end : ends) end.wait();
}

// torch makes only non-blocking streams, which do not wait for the default one.
extern "C" cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int) {
  Lock lock(streams.mutex);
  streams.all.push_back(*stream = new CUstream_st(current_device()));
  return cudaSuccess;
}

CUDA(cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned flags), cudaStreamCreateWithPriority(stream, flags, 0))
CUDA(cudaStreamDestroy(cudaStream_t))
CUDA(cudaStreamGetPriority(cudaStream_t, int* priority), *priority = 0)
CUDA(cudaLaunchHostFunc(cudaStream_t s, cudaHostFn_t function, void* data), resolve(s)->push([=] { function(data); }))

extern "C" cudaError_t cudaStreamQuery(cudaStream_t stream) {
  TRY(refuse_if_captured(resolve(stream)->capture));
  TRY(refuse_during_capture());
  bool idle = end_of(stream).reached();
  TRY(fault());
  return idle ? cudaSuccess : cudaErrorNotReady;
}

extern "C" cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  TRY(refuse_if_captured(resolve(stream)->capture));
  TRY(refuse_during_capture());
  end_of(stream).wait();
  TRY(fault());
  return cudaSuccess;
}

extern "C" cudaError_t cudaDeviceSynchronize() {
  TRY(refuse_during_capture());
  wait_for_device(current_device());
  TRY(fault());
  return cudaSuccess;
}
