// An event is a position in a stream's queue and, if it is timed, the moment at which the stream got there.

#include <pthread.h>

#include <chrono>
#include <cstring>

#include "graphs.h"
#include "streams.h"

using Clock = std::chrono::steady_clock;

struct CUevent_st {
  bool timed;
  Position position;
  std::shared_ptr<Clock::time_point> time;  // shared with the task that sets it, which may outlive the event
  Capture* capture = nullptr;               // the one in which it was last recorded
};

static std::atomic<long> queries{0};

// For tests: how often this process has called cudaEventQuery, apart from torch's own watchdog.
extern "C" long standin_event_queries() { return queries; }

static bool is_watchdog() {
  char name[16] = "";
  pthread_getname_np(pthread_self(), name, sizeof name);
  return strcmp(name, "pt_nccl_watchdg") == 0;
}

CUDA(cudaEventCreateWithFlags(cudaEvent_t* e, unsigned flags), *e = new CUevent_st{!(flags & cudaEventDisableTiming)})
CUDA(cudaEventCreate(cudaEvent_t* event), cudaEventCreateWithFlags(event, cudaEventDefault))
CUDA(cudaEventDestroy(cudaEvent_t event), delete event)

extern "C" cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  TRY(fault());
  stream = resolve(stream);
  if ((event->capture = stream->capture)) return cudaSuccess;
  if (event->timed) {
    event->time = std::make_shared<Clock::time_point>();
    stream->push([time = event->time] { *time = Clock::now(); });
  }
  event->position = end_of(stream);
  return cudaSuccess;
}

extern "C" cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned) {
  return cudaEventRecord(event, stream);
}

extern "C" cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
  TRY(fault());
  if (event->capture)
    event->capture->include(resolve(stream));
  else
    resolve(stream)->push([position = event->position] { position.wait(); });
  return cudaSuccess;
}

static cudaError_t may_ask_about(cudaEvent_t event) {
  if (event->capture) return event->capture->invalidate(), cudaErrorCapturedEvent;
  return refuse_during_capture();
}

extern "C" cudaError_t cudaEventQuery(cudaEvent_t event) {
  if (!is_watchdog()) queries++;
  TRY(may_ask_about(event));
  bool reached = event->position.reached();
  TRY(fault());
  return reached ? cudaSuccess : cudaErrorNotReady;
}

extern "C" cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  TRY(may_ask_about(event));
  event->position.wait();
  TRY(fault());
  return cudaSuccess;
}

extern "C" cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  TRY(fault());
  if (!start->time || !end->time) return fail(cudaErrorInvalidResourceHandle);
  if (!start->position.reached() || !end->position.reached()) return cudaErrorNotReady;
  *milliseconds = std::chrono::duration<float, std::milli>(*end->time - *start->time).count();
  return cudaSuccess;
}
