// ncclGroupStart and ncclGroupEnd. Every op and every abort takes effect at the end of a group, if only of its own.

#include <utility>

#include "nccl_transport.h"

static thread_local struct {
  int depth = 0;
  std::vector<Op> ops;
  std::vector<ncclComm_t> aborted;
} group;

// A group's ops on one stream are one kernel, so they do not wait for each other.
static void launch(const std::vector<Op>& ops) {
  std::map<cudaStream_t, std::vector<Op>> kernels;
  for (const Op& op : ops) kernels[op.stream].push_back(op);
  for (auto& [stream, kernel] : kernels) {
    int count = stream->capture ? 0 : 1;  // a captured kernel is not queued, and may run any number of times
    for (const Op& op : kernel) op.comm->queued_ops += count;
    stream->push([kernel = kernel, count] {
      carry_out(kernel);
      for (const Op& op : kernel) op.comm->queued_ops -= count;
    });
  }
}

extern "C" ncclResult_t ncclGroupStart() {
  group.depth++;
  return ncclSuccess;
}

extern "C" ncclResult_t ncclGroupEnd() {
  if (group.depth == 0) return ncclInvalidUsage;
  if (--group.depth > 0) return ncclSuccess;
  // An abort frees device memory, which waits for every kernel on the device, other communicators' too.
  for (ncclComm_t comm : std::exchange(group.aborted, {})) wait_for_device(comm->device);
  std::vector<Op> ops = std::exchange(group.ops, {});
  if (ops.empty()) return ncclSuccess;
  if (fault()) return ncclUnhandledCudaError;
  // Connections are made on first use, and the host waits for the other end.
  std::vector<Op> handshakes;
  for (const Op& op : ops) handshakes.push_back(op.handshake());
  return on_host(ops[0].comm, [=] {
    carry_out(handshakes);
    launch(ops);
  });
}

ncclResult_t issue(Op op, cudaStream_t stream) {
  if (op.comm->aborted) return ncclInvalidUsage;
  op.stream = resolve(stream);
  ncclGroupStart();
  group.ops.push_back(op.address());
  return ncclGroupEnd();
}

extern "C" ncclResult_t ncclCommAbort(ncclComm_t comm) {
  if (!comm) return ncclSuccess;
  ncclGroupStart();
  comm->aborted = true;
  group.aborted.push_back(comm);
  return ncclGroupEnd();
}
