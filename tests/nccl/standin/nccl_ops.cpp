// Collectives, sends and recvs. In every collective, each rank gets all the inputs and works out its own result.

#include <algorithm>

#include "nccl_transport.h"

static size_t size_of(size_t count, ncclDataType_t type) {
  if (type == ncclInt64 || type == ncclUint64 || type == ncclFloat64) return 8 * count;
  if (type == ncclInt32 || type == ncclUint32 || type == ncclFloat32) return 4 * count;
  return type == ncclFloat16 || type == ncclBfloat16 ? 2 * count : count;
}

template <class T>
static T combine(T a, T b, ncclRedOp_t how) {
  if (how == ncclProd) return a * b;
  if (how == ncclMax) return std::max(a, b);
  if (how == ncclMin) return std::min(a, b);
  return a + b;
}

template <class T>
static void reduce_as(void* out, Messages& inputs, size_t first, size_t count, ncclRedOp_t how) {
  for (size_t i = 0; i < count; i++) {
    auto element_of = [&](size_t rank) { return ((T*)inputs[rank].data())[first + i]; };
    T result = element_of(0);
    for (size_t rank = 1; rank < inputs.size(); rank++) result = combine(result, element_of(rank), how);
    ((T*)out)[i] = how == ncclAvg ? result / T(inputs.size()) : result;
  }
}

// Other types, such as the 16-bit ones, are left as they are.
static void reduce(void* out, Messages& inputs, size_t first, size_t count, ncclDataType_t type, ncclRedOp_t how) {
  if (type == ncclFloat32) reduce_as<float>(out, inputs, first, count, how);
  if (type == ncclFloat64) reduce_as<double>(out, inputs, first, count, how);
  if (type == ncclInt32) reduce_as<int32_t>(out, inputs, first, count, how);
  if (type == ncclInt64) reduce_as<int64_t>(out, inputs, first, count, how);
  if (type == ncclUint8) reduce_as<uint8_t>(out, inputs, first, count, how);
}

static ncclResult_t collective(const std::string& kind, const void* in, size_t bytes, ncclComm_t comm,
                               cudaStream_t stream, std::function<void(Messages&)> finish) {
  auto all = comm->all_ranks();
  return issue({comm, "collective", kind + std::to_string(bytes), all, all, in, bytes, finish}, stream);
}

extern "C" {

ncclResult_t ncclAllReduce(const void* in, void* out, size_t count, ncclDataType_t type, ncclRedOp_t how,
                           ncclComm_t comm, cudaStream_t stream) {
  return collective("all_reduce", in, size_of(count, type), comm, stream,
                    [=](Messages& inputs) { reduce(out, inputs, 0, count, type, how); });
}

ncclResult_t ncclReduce(const void* in, void* out, size_t count, ncclDataType_t type, ncclRedOp_t how, int root,
                        ncclComm_t comm, cudaStream_t stream) {
  return collective("reduce", in, size_of(count, type), comm, stream, [=](Messages& inputs) {
    if (comm->rank == root) reduce(out, inputs, 0, count, type, how);
  });
}

ncclResult_t ncclReduceScatter(const void* in, void* out, size_t count, ncclDataType_t type, ncclRedOp_t how,
                               ncclComm_t comm, cudaStream_t stream) {
  return collective("reduce_scatter", in, size_of(count * comm->size, type), comm, stream,
                    [=](Messages& inputs) { reduce(out, inputs, count * comm->rank, count, type, how); });
}

ncclResult_t ncclAllGather(const void* in, void* out, size_t count, ncclDataType_t type, ncclComm_t comm,
                           cudaStream_t stream) {
  size_t bytes = size_of(count, type);
  return collective("all_gather", in, bytes, comm, stream, [=](Messages& inputs) {
    for (int rank : comm->all_ranks()) inputs[rank].copy((char*)out + rank * bytes, bytes);
  });
}

ncclResult_t ncclBroadcast(const void* in, void* out, size_t count, ncclDataType_t type, int root, ncclComm_t comm,
                           cudaStream_t stream) {
  size_t bytes = size_of(count, type);
  return collective("broadcast", comm->rank == root ? in : out, bytes, comm, stream,
                    [=](Messages& inputs) { inputs[root].copy((char*)out, bytes); });
}

ncclResult_t ncclBcast(void* data, size_t count, ncclDataType_t type, int root, ncclComm_t comm, cudaStream_t stream) {
  return ncclBroadcast(data, data, count, type, root, comm, stream);
}

ncclResult_t ncclSend(const void* in, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  size_t bytes = size_of(count, type);
  return issue({comm, "p2p", std::to_string(bytes), {peer}, {}, in, bytes}, stream);
}

ncclResult_t ncclRecv(void* out, size_t count, ncclDataType_t type, int peer, ncclComm_t comm, cudaStream_t stream) {
  size_t bytes = size_of(count, type);
  auto keep = [=](Messages& messages) { messages[0].copy((char*)out, bytes); };
  return issue({comm, "p2p", std::to_string(bytes), {}, {peer}, nullptr, 0, keep}, stream);
}

ncclResult_t ncclAlltoAll(const void* in, void* out, size_t count, ncclDataType_t type, ncclComm_t comm,
                          cudaStream_t stream) {
  ncclGroupStart();
  for (int peer : comm->all_ranks()) {
    ncclSend((const char*)in + size_of(count * peer, type), count, type, peer, comm, stream);
    ncclRecv((char*)out + size_of(count * peer, type), count, type, peer, comm, stream);
  }
  return ncclGroupEnd();
}

ncclResult_t ncclGather(const void* in, void* out, size_t count, ncclDataType_t type, int root, ncclComm_t comm,
                        cudaStream_t stream) {
  ncclGroupStart();
  ncclSend(in, count, type, root, comm, stream);
  if (comm->rank == root)
    for (int peer : comm->all_ranks())
      ncclRecv((char*)out + size_of(count * peer, type), count, type, peer, comm, stream);
  return ncclGroupEnd();
}

}  // extern "C"
