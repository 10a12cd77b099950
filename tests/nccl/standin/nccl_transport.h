// How ranks meet. Each message is a file in the shared folder, which its receiver deletes.
#pragma once

// nccl.h includes these three, which need headers that no wheel has.
#define __CUDA_FP16_H__
#define __CUDA_BF16_H__
#define __CUDA_FP8_H__

#include <nccl.h>

#include <map>

#include "streams.h"

struct ncclComm {
  std::string id;
  int rank = 0, size = 0, device = current_device();
  bool blocking = true, finalized = false;
  std::atomic<bool> aborted{false};
  std::atomic<ncclResult_t> error{ncclSuccess};
  std::atomic<int> host_jobs{0}, queued_ops{0};
  std::map<std::string, long> sent, received;  // the number of messages so far, by route
  long splits = 0;

  std::vector<int> all_ranks() const;
};

using Messages = std::vector<Bytes>;

// One rank's part in a collective, a send or a recv.
struct Op {
  ncclComm_t comm;
  std::string channel;  // ops pair up in their order on a channel...
  std::string terms;    // ...and meet only if these are equal
  std::vector<int> to, from;
  const void* data = nullptr;
  size_t bytes = 0;
  std::function<void(Messages&)> finish;  // is given one message for each of `from`
  cudaStream_t stream = nullptr;
  std::vector<std::string> outbox, inbox;

  // Takes the op's turn on each of its routes, and so fixes the names of its files.
  Op& address();
  // An empty exchange with those of its peers that no earlier op has connected to.
  Op handshake() const;
};

// Runs ops side by side, as those of one group are. Returns when all have ended or been aborted.
void carry_out(const std::vector<Op>& ops);

// Blocks until all ranks have come, and gives each one's `value`. Gives nothing if the communicator is aborted.
Messages meet(ncclComm_t comm, const std::string& purpose, const Bytes& value = "");

// Runs a job that blocks the host, or does so in the background if the communicator is non-blocking.
ncclResult_t on_host(ncclComm_t comm, std::function<void()> job);

// Queues an op on a stream, at once or at the end of the open group.
ncclResult_t issue(Op op, cudaStream_t stream);
