#include "nccl_transport.h"

#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <numeric>
#include <set>
#include <thread>

std::vector<int> ncclComm::all_ranks() const {
  std::vector<int> ranks(size);
  std::iota(ranks.begin(), ranks.end(), 0);
  return ranks;
}

static std::string route(const std::string& channel, int source, int target) {
  return channel + "." + std::to_string(source) + "-" + std::to_string(target);
}

Op& Op::address() {
  auto next_file = [this](std::map<std::string, long>& counts, const std::string& route) {
    return shared_folder() + "/" + comm->id + "." + route + "." + std::to_string(counts[route]++) + "." + terms;
  };
  for (int peer : to) outbox.push_back(next_file(comm->sent, route(channel, comm->rank, peer)));
  for (int peer : from) inbox.push_back(next_file(comm->received, route(channel, peer, comm->rank)));
  return *this;
}

Op Op::handshake() const {
  Op op{comm, "connect-" + channel};
  for (int peer : to)
    if (!comm->sent.count(route(op.channel, comm->rank, peer))) op.to.push_back(peer);
  for (int peer : from)
    if (!comm->received.count(route(op.channel, peer, comm->rank))) op.from.push_back(peer);
  return op.address();
}

static bool exists(const std::string& file) { return access(file.c_str(), F_OK) == 0; }

static void send(const Op& op) {
  for (const std::string& file : op.outbox) {
    std::ofstream(file + ".part").write((const char*)op.data, op.bytes);
    rename((file + ".part").c_str(), file.c_str());
  }
}

// Takes the op's messages if all of them have arrived.
static bool receive(const Op& op) {
  if (!std::all_of(op.inbox.begin(), op.inbox.end(), exists)) return false;
  Messages messages;
  for (const std::string& file : op.inbox) {
    std::ifstream in(file, std::ios::ate);
    Bytes& message = messages.emplace_back(std::max<long>(in.tellg(), 0), '\0');
    in.seekg(0).read(message.data(), message.size());
    unlink(file.c_str());
  }
  if (op.finish) op.finish(messages);
  return true;
}

void carry_out(const std::vector<Op>& ops) {
  for (const Op& op : ops)
    if (!op.comm->aborted) send(op);
  std::set<const Op*> received;
  auto has_ended = [&](const Op& op) {
    if (op.comm->aborted) return true;
    if (!received.count(&op) && receive(op)) received.insert(&op);
    return received.count(&op) && std::none_of(op.outbox.begin(), op.outbox.end(), exists);
  };
  // Counted, since all_of would stop at the first op that has to wait, and starve the others.
  wait_until([&] { return size_t(std::count_if(ops.begin(), ops.end(), has_ended)) == ops.size(); });
  for (const Op& op : ops)
    for (const std::string& file : op.outbox) unlink(file.c_str());  // a late peer must not pair with an aborted op
}

Messages meet(ncclComm_t comm, const std::string& purpose, const Bytes& value) {
  Messages values;
  auto keep = [&](Messages& messages) { values = messages; };
  carry_out({Op{comm, purpose, "", comm->all_ranks(), comm->all_ranks(), value.data(), value.size(), keep}.address()});
  return values;
}

ncclResult_t on_host(ncclComm_t comm, std::function<void()> job) {
  comm->host_jobs++;
  auto counted = [=] {
    job();
    comm->host_jobs--;
  };
  if (!comm->blocking) {
    std::thread(counted).detach();
    return ncclInProgress;
  }
  counted();
  return comm->aborted ? ncclInternalError : comm->error.load();
}
