// Stream capture, and the calls that CUDA prohibits while one is under way.
#pragma once

#include <thread>

#include "streams.h"

struct CUgraph_st {
  std::vector<Task> tasks;  // in the order of capture, which respects every dependency between streams
};

// Never destroyed, since events remember the capture in which they were recorded.
struct Capture {
  const unsigned long long id;
  const cudaStreamCaptureMode mode;
  const std::thread::id thread;
  const cudaGraph_t graph = new CUgraph_st;
  std::vector<cudaStream_t> streams;  // empty once it has ended
  std::atomic<bool> invalidated{false};

  void add(Task task);
  // A stream joins the capture by waiting for one of its events.
  void include(cudaStream_t stream);
  void invalidate() { invalidated = true; }
};

// For "potentially unsafe" calls, such as an event query or cudaMalloc. By default they are prohibited on every thread
// while any thread captures, and making one invalidates the capture. See cudaThreadExchangeStreamCaptureMode.
cudaError_t refuse_during_capture();

// For calls that ask about a stream which is being captured. No mode allows those.
cudaError_t refuse_if_captured(Capture* capture);
