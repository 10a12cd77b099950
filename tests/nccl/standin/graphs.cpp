#include "graphs.h"

#include <set>
#include <utility>

static struct Captures {
  std::recursive_mutex mutex;
  std::set<Capture*> ongoing;
  unsigned long long begun = 0;
}& captures = *new Captures;

static thread_local cudaStreamCaptureMode thread_mode = cudaStreamCaptureModeGlobal;

void Capture::add(Task task) {
  std::lock_guard lock(captures.mutex);
  graph->tasks.push_back(std::move(task));
}

void Capture::include(cudaStream_t stream) {
  std::lock_guard lock(captures.mutex);
  if (!captures.ongoing.count(this)) return;
  streams.push_back(stream);
  stream->capture = this;
}

static bool restricts_this_thread(const Capture& capture) {
  if (thread_mode == cudaStreamCaptureModeRelaxed) return false;
  if (capture.thread == std::this_thread::get_id()) return capture.mode != cudaStreamCaptureModeRelaxed;
  return thread_mode == cudaStreamCaptureModeGlobal && capture.mode == cudaStreamCaptureModeGlobal;
}

cudaError_t refuse_during_capture() {
  std::lock_guard lock(captures.mutex);
  for (Capture* capture : captures.ongoing)
    if (restricts_this_thread(*capture)) return refuse_if_captured(capture);
  return cudaSuccess;
}

cudaError_t refuse_if_captured(Capture* capture) {
  if (!capture) return cudaSuccess;
  capture->invalidate();
  return cudaErrorStreamCaptureUnsupported;
}

CUDA(cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode), std::swap(*mode, thread_mode))

extern "C" cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode mode) {
  std::lock_guard lock(captures.mutex);
  if (resolve(stream)->capture) return fail(cudaErrorIllegalState);
  auto capture = new Capture{++captures.begun, mode, std::this_thread::get_id()};
  captures.ongoing.insert(capture);
  capture->include(resolve(stream));
  return cudaSuccess;
}

extern "C" cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  std::lock_guard lock(captures.mutex);
  Capture* capture = resolve(stream)->capture;
  if (!capture) return fail(cudaErrorIllegalState);
  captures.ongoing.erase(capture);
  for (cudaStream_t member : std::exchange(capture->streams, {})) member->capture = nullptr;
  *graph = capture->invalidated ? nullptr : capture->graph;
  return *graph ? cudaSuccess : fail(cudaErrorStreamCaptureInvalidated);
}

extern "C" cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status,
                                                unsigned long long* id, cudaGraph_t* graph, const cudaGraphNode_t**,
                                                const cudaGraphEdgeData**, size_t* dependencies) {
  *status = cudaStreamCaptureStatusNone;
  if (Capture* capture = resolve(stream)->capture) {
    *status = capture->invalidated ? cudaStreamCaptureStatusInvalidated : cudaStreamCaptureStatusActive;
    if (id) *id = capture->id;
    if (graph) *graph = capture->graph;
    if (dependencies) *dependencies = 0;
  }
  return cudaSuccess;
}

CUDA(cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status),
     cudaStreamGetCaptureInfo(stream, status))

struct CUgraphExec_st : CUgraph_st {};

CUDA(cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t*, size_t* count), *count = graph->tasks.size())
CUDA(cudaGraphInstantiateWithFlags(cudaGraphExec_t* made, cudaGraph_t graph, unsigned long long),
     *made = new CUgraphExec_st{*graph})
CUDA(cudaGraphLaunch(cudaGraphExec_t graph, cudaStream_t stream),
     for (const Task& task : graph->tasks) resolve(stream)->push(task))
CUDA(cudaGraphDestroy(cudaGraph_t graph), delete graph)
CUDA(cudaGraphExecDestroy(cudaGraphExec_t graph), delete graph)
