// A stream is a thread with a queue of tasks, so the host runs ahead of it.
#pragma once

#include <atomic>
#include <condition_variable>
#include <deque>
#include <memory>
#include <vector>

#include "common.h"

using Task = std::function<void()>;
struct Capture;

struct CUstream_st {
  explicit CUstream_st(int device) : device(device) {}

  // Queues a task, or adds it to the graph if the stream is being captured.
  void push(Task task);

  const int device;
  std::atomic<long> issued{0}, done{0};
  std::atomic<Capture*> capture{nullptr};

 private:
  void work();

  std::mutex mutex;
  std::condition_variable wake;
  std::deque<Task> queue;
};

// A position in a stream's queue. The default one has always been reached.
struct Position {
  cudaStream_t stream = nullptr;
  long tasks = 0;

  bool reached() const { return !stream || stream->done >= tasks; }
  // Also returns once a kernel has faulted.
  void wait() const;
};

// Turns the handles that stand for the default stream into the current device's.
cudaStream_t resolve(cudaStream_t stream);

Position end_of(cudaStream_t stream);
void wait_for_device(int device);
