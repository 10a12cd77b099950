// Starting, splitting and ending communicators.

#include <unistd.h>

#include <random>

#include "nccl_transport.h"

static std::atomic<const char*> last_error{""};

static void take_time_to_start() { usleep(1000 * setting("STANDIN_INIT_MS", 500)); }

static const char* duplicate_gpu_message([[maybe_unused]] ncclComm_t comm, [[maybe_unused]] int peer) {
#if NCCL_VERSION_CODE >= NCCL_VERSION(2, 30, 0)
  return "Multiple Ranks are using the same GPU/Partition. "
         "Set NCCL_MULTI_RANK_GPU_ENABLE=1 to enable this configuration.";
#else
  char* message = new char[100];
  sprintf(message, "Duplicate GPU detected : rank %d and rank %d both on CUDA device %x", comm->rank, peer,
          comm->device);
  return message;
#endif
}

// NCCL refuses two ranks on one GPU of one host, and believes NCCL_HOSTID about which host that is.
static void start(ncclComm_t comm) {
  const char* host = getenv("NCCL_HOSTID");
  Messages gpus = meet(comm, "init", std::to_string(comm->device) + " on " + (host ? host : "this host"));
  for (int peer = 0; peer < int(gpus.size()); peer++)
    if (peer != comm->rank && gpus[peer] == gpus[comm->rank]) {
      last_error = duplicate_gpu_message(comm, peer);
      comm->error = ncclInvalidUsage;
      return;
    }
  take_time_to_start();
}

// Gives this rank's child communicator, or null if it joins none.
static ncclComm_t split(ncclComm_t parent, int color, int key, bool blocking) {
  using Wish = std::pair<int, int>;
  Wish own{color, key};
  Messages wishes = meet(parent, "split", Bytes((const char*)&own, sizeof own));
  long number = ++parent->splits;
  if (color == NCCL_SPLIT_NOCOLOR || parent->aborted) return nullptr;
  auto id = parent->id + "s" + std::to_string(number) + "c" + std::to_string(color);
  auto child = new ncclComm{id, 0, 0, parent->device, blocking};
  for (int rank : parent->all_ranks()) {
    auto [their_color, their_key] = *(const Wish*)wishes[rank].data();
    if (their_color != color) continue;
    child->size++;
    child->rank += std::pair(their_key, rank) < std::pair(key, parent->rank);
  }
  take_time_to_start();
  return child;
}

extern "C" {

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  *id = {};
  sprintf(id->internal, "%d-%x", getpid(), std::random_device()());
  return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* made, int size, ncclUniqueId id, int rank, ncclConfig_t* config) {
  ncclComm_t comm = *made = new ncclComm{id.internal, rank, size};
  comm->blocking = !config || config->blocking != 0;
  return on_host(comm, [=] { start(comm); });
}

ncclResult_t ncclCommInitRank(ncclComm_t* made, int size, ncclUniqueId id, int rank) {
  return ncclCommInitRankConfig(made, size, id, rank, nullptr);
}

// All the parent's ranks take part, also those that join no child.
ncclResult_t ncclCommSplit(ncclComm_t parent, int color, int key, ncclComm_t* made, ncclConfig_t* config) {
  *made = nullptr;
  bool blocking = config ? config->blocking != 0 : parent->blocking;
  return on_host(parent, [=] { *made = split(parent, color, key, blocking); });
}

// Waits for the communicator's own ops, and then for all ranks of the node.
ncclResult_t ncclCommFinalize(ncclComm_t comm) {
  comm->finalized = true;
  return on_host(comm, [=] {
    wait_until([=] { return comm->queued_ops == 0 || fault(); });
    meet(comm, "finalize");
  });
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) {
  if (comm && !comm->finalized) ncclCommFinalize(comm);
  return ncclSuccess;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* state) {
  *state = !comm ? ncclSuccess : !comm->blocking && comm->host_jobs ? ncclInProgress : comm->error.load();
  return ncclSuccess;
}

ncclResult_t ncclCommCount(ncclComm_t comm, int* count) { return *count = comm->size, ncclSuccess; }
ncclResult_t ncclCommUserRank(ncclComm_t comm, int* rank) { return *rank = comm->rank, ncclSuccess; }
const char* ncclGetLastError(ncclComm_t) { return last_error; }

}  // extern "C"
