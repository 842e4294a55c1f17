// A call only files its work and says "in progress". The work reaches the stream when the caller
// polls, and ends when all ranks have brought theirs, so a missing wait of either kind reads stale
// data.
#include <nccl.h>

#include <algorithm>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <utility>

#include "lib/comm/host_reduction.h"
#include "lib/comm/nccl_functions.h"

namespace {

using optbench::comm::Reduction;
using optbench::stand_in::NcclRecord;

enum class Kind : uint8_t { send, receive, all_gather, reduce_scatter, all_reduce, split };

struct Operation {
  Kind kind;
  const std::byte* from = nullptr;
  std::byte* to = nullptr;
  size_t count = 0;
  ncclDataType_t type = ncclUint8;
  ncclRedOp_t reduction = ncclSum;
  int peer = 0;  // or a split's color
  int key = 0;
  ncclComm_t* part = nullptr;
  ncclComm_t comm = nullptr;

  size_t bytes() const { return count * std::array<size_t, 5>{1, 4, 2, 2, 4}.at(type); }
};

struct Clique {
  std::vector<ncclComm_t> members;
  std::vector<std::deque<Operation>> collectives;                    // by rank
  std::map<std::tuple<Kind, int, int>, std::deque<Operation>> mail;  // by kind, sender and receiver
};

}  // namespace

struct ncclComm {  // NOLINT(readability-identifier-naming)
  std::shared_ptr<Clique> clique;
  int rank;
  int device;
  std::shared_ptr<std::atomic<int>> unfinished;  // on its stream
  std::vector<Operation> filed = {};
  int posted = 0;
  bool in_progress = true;
  bool awaits_peers = true;
  bool finalized = false;
  ncclResult_t error = ncclSuccess;
};

namespace {

std::mutex mutex;
NcclRecord record;
std::map<int, std::shared_ptr<Clique>> cliques;
int ids = 0;
thread_local int group_depth = 0;
thread_local bool breaks_next = false;

ncclResult_t broken(const char* rule) {
  record.broken_rules.emplace_back(rule);
  return ncclInvalidUsage;
}

std::shared_ptr<Clique> make_clique(size_t ranks) {
  return std::make_shared<Clique>(
      Clique{std::vector<ncclComm_t>(ranks), std::vector<std::deque<Operation>>(ranks), {}});
}

void finish(const Operation& operation) {
  --operation.comm->posted;
  --*operation.comm->unfinished;
}

void split(std::vector<Operation> calls) {
  std::stable_sort(calls.begin(), calls.end(),
                   [](const auto& a, const auto& b) { return a.key < b.key; });
  std::map<int, std::vector<Operation>> by_color;
  for (const Operation& call : calls) {
    call.comm->awaits_peers = false;
    if (call.peer != NCCL_SPLIT_NOCOLOR) by_color[call.peer].push_back(call);
  }
  for (const auto& [color, members] : by_color) {
    const std::shared_ptr<Clique> clique = make_clique(members.size());
    for (size_t rank = 0; rank < members.size(); ++rank) {
      const ncclComm& parent = *members[rank].comm;
      *members[rank].part = clique->members[rank] =
          new ncclComm{clique, static_cast<int>(rank), parent.device, parent.unfinished};
      clique->members[rank]->awaits_peers = false;
      ++record.alive;
    }
  }
}

void move_data(const std::vector<Operation>& calls) {
  const Operation& first = calls.front();
  const size_t bytes = first.bytes();
  std::vector<std::byte> all;
  if (first.kind == Kind::all_gather) {
    for (const Operation& call : calls) all.insert(all.end(), call.from, call.from + bytes);
  } else {
    const size_t parts = first.kind == Kind::reduce_scatter ? calls.size() : 1;
    Reduction reduction = first.type == ncclBfloat16 ? Reduction::sum_bf16 : Reduction::sum_fp16;
    if (first.type == ncclFloat32) reduction = Reduction::sum_fp32;
    if (first.reduction == ncclMax) reduction = Reduction::max_uint32;
    // From the last rank down, which is not the order of any other communicator.
    all.assign(calls.back().from, calls.back().from + parts * bytes);
    for (size_t rank = calls.size() - 1; rank-- > 0;)
      optbench::comm::reduce_into(reduction, all.data(), calls[rank].from, parts * first.count);
  }
  for (size_t rank = 0; rank < calls.size(); ++rank) {
    const bool scatters = first.kind == Kind::reduce_scatter;
    std::copy_n(all.data() + (scatters ? rank * bytes : 0), scatters ? bytes : all.size(),
                calls[rank].to);
  }
}

void match_collectives(Clique& clique) {
  const auto is_empty = [](const auto& queue) { return queue.empty(); };
  while (std::none_of(clique.collectives.begin(), clique.collectives.end(), is_empty)) {
    std::vector<Operation> calls;
    for (std::deque<Operation>& queue : clique.collectives) {
      calls.push_back(queue.front());
      queue.pop_front();
    }
    const auto shape = [](const Operation& call) {
      return std::tuple(call.kind, call.count, call.type, call.reduction);
    };
    if (std::any_of(calls.begin(), calls.end(),
                    [&](const Operation& call) { return shape(call) != shape(calls[0]); })) {
      for (const Operation& call : calls)
        call.comm->error = broken("ranks must make the same calls in the same order");
      return;
    }
    calls[0].kind == Kind::split ? split(calls)
                                 : optbench::stand_in::queue_work([calls] { move_data(calls); });
    std::for_each(calls.begin(), calls.end(), &finish);
  }
}

void match_mail(Clique& clique, int sender, int receiver) {
  std::deque<Operation>& sends = clique.mail[{Kind::send, sender, receiver}];
  std::deque<Operation>& receives = clique.mail[{Kind::receive, sender, receiver}];
  for (; !sends.empty() && !receives.empty(); sends.pop_front(), receives.pop_front()) {
    const Operation send = sends.front();
    const Operation receive = receives.front();
    if (send.bytes() != receive.bytes()) {
      receive.comm->error = broken("a receive must have its send's size");
      continue;
    }
    optbench::stand_in::queue_work([=] { std::copy_n(send.from, send.bytes(), receive.to); });
    finish(send);
    finish(receive);
  }
}

void post(ncclComm& comm) {
  for (const Operation& operation : std::exchange(comm.filed, {})) {
    ++comm.posted;
    ++*comm.unfinished;
    if (comm.error != ncclSuccess) continue;
    if (operation.kind == Kind::send || operation.kind == Kind::receive) {
      const bool sends = operation.kind == Kind::send;
      const int sender = sends ? comm.rank : operation.peer;
      const int receiver = sends ? operation.peer : comm.rank;
      comm.clique->mail[{operation.kind, sender, receiver}].push_back(operation);
      match_mail(*comm.clique, sender, receiver);
    } else {
      comm.clique->collectives[static_cast<size_t>(comm.rank)].push_back(operation);
      match_collectives(*comm.clique);
    }
  }
}

const char* misuse(const ncclComm& comm, const Operation& call) {
  using optbench::stand_in::is_device_memory;
  const size_t ranks = comm.clique->members.size();
  const size_t from_bytes = call.bytes() * (call.kind == Kind::reduce_scatter ? ranks : 1);
  const size_t to_bytes = call.bytes() * (call.kind == Kind::all_gather ? ranks : 1);
  const size_t own = static_cast<size_t>(comm.rank) * call.bytes();
  const bool is_mail = call.kind == Kind::send || call.kind == Kind::receive;
  int device = 0;
  cudaGetDevice(&device);
  if (comm.in_progress || comm.finalized)
    return "a communicator must have settled before its next call";
  if (device != comm.device) return "the communicator's device must be current";
  if (is_mail && group_depth == 0)
    return "sends and receives that wait for each other need a group";
  if (is_mail && (call.peer < 0 || std::cmp_greater_equal(call.peer, ranks)))
    return "a peer must be a rank";
  if ((call.from != nullptr && !is_device_memory(call.from, from_bytes)) ||
      (call.to != nullptr && !is_device_memory(call.to, to_bytes)))
    return "buffers must be in device memory";
  if (is_mail || call.kind == Kind::split || call.from >= call.to + to_bytes ||
      call.to >= call.from + from_bytes)
    return nullptr;
  const bool in_place = call.kind == Kind::all_gather
                            ? call.from == call.to + own
                            : call.to == call.from + (call.kind == Kind::reduce_scatter ? own : 0);
  return in_place ? nullptr : "buffers may overlap only as the in-place form says";
}

ncclResult_t file(ncclComm_t comm, Operation operation) {
  const std::lock_guard lock(mutex);
  if (const char* rule = misuse(*comm, operation)) return broken(rule);
  ++record.operations;
  if (std::exchange(breaks_next, false)) comm->error = ncclRemoteError;
  operation.comm = comm;
  comm->filed.push_back(operation);
  comm->awaits_peers = operation.kind == Kind::split;
  comm->in_progress = group_depth == 0;
  return group_depth == 0 ? ncclInProgress : ncclSuccess;
}

void forget(ncclComm_t comm) {
  const auto is_own = [&](const Operation& operation) { return operation.comm == comm; };
  for (auto& queue : comm->clique->collectives) std::erase_if(queue, is_own);
  for (auto& entry : comm->clique->mail) std::erase_if(entry.second, is_own);
  *comm->unfinished -= comm->posted;
  comm->clique->members[static_cast<size_t>(comm->rank)] = nullptr;
  --record.alive;
  delete comm;
}

const std::byte* source(const void* data) { return static_cast<const std::byte*>(data); }
std::byte* target(void* data) { return static_cast<std::byte*>(data); }

}  // namespace

ncclResult_t ncclGetVersion(int* version) {
  *version = 0;
  return ncclSuccess;
}

const char* ncclGetErrorString(ncclResult_t result) {
  return result == ncclRemoteError ? "remote error" : "invalid usage";
}

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  const std::lock_guard lock(mutex);
  id->number = ++ids;
  return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int ranks, ncclUniqueId id, int rank,
                                    ncclConfig_t* config) {
  const std::lock_guard lock(mutex);
  if (config->blocking != 0)
    return broken("only a non-blocking communicator can be aborted safely");
  if (id.number == 0 || group_depth > 0) return broken("all ranks need one id, outside a group");
  std::shared_ptr<Clique>& clique = cliques[id.number];
  if (!clique) clique = make_clique(static_cast<size_t>(ranks));
  int device = 0;
  cudaGetDevice(&device);
  std::vector<ncclComm_t>& members = clique->members;
  *comm = members.at(static_cast<size_t>(rank)) =
      new ncclComm{clique, rank, device, optbench::stand_in::unfinished_on_stream()};
  ++record.alive;
  if (std::count(members.begin(), members.end(), nullptr) > 0) return ncclInProgress;
  for (ncclComm_t member : members) {
    member->awaits_peers = false;
    const auto shares_device = [&](ncclComm_t other) { return other->device == member->device; };
    if (std::count_if(members.begin(), members.end(), shares_device) > 1)
      member->error = broken("two ranks cannot share a GPU");
  }
  return ncclInProgress;
}

ncclResult_t ncclCommSplit(ncclComm_t comm, int color, int key, ncclComm_t* part,
                           ncclConfig_t* /*config*/) {
  return file(comm, {.kind = Kind::split, .peer = color, .key = key, .part = part});
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* state) {
  const std::lock_guard lock(mutex);
  if (group_depth > 0) return broken("a group must be ended before it is waited for");
  post(*comm);
  comm->in_progress = comm->awaits_peers;
  *state = comm->error == ncclSuccess && comm->in_progress ? ncclInProgress : comm->error;
  return ncclSuccess;
}

ncclResult_t ncclCommFinalize(ncclComm_t comm) {
  const std::lock_guard lock(mutex);
  if (comm->in_progress || comm->error != ncclSuccess)
    return broken("a communicator that failed can only be aborted");
  comm->finalized = comm->in_progress = true;
  return ncclInProgress;
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) {
  const std::lock_guard lock(mutex);
  if (!comm->finalized || comm->in_progress || comm->posted > 0)
    broken("destroying needs a finished finalise");
  forget(comm);
  return ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
  const std::lock_guard lock(mutex);
  ++record.aborted;
  forget(comm);
  return ncclSuccess;
}

ncclResult_t ncclGroupStart() {
  ++group_depth;
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd() { return --group_depth == 0 ? ncclInProgress : ncclSuccess; }

ncclResult_t ncclSend(const void* data, size_t count, ncclDataType_t type, int peer,
                      ncclComm_t comm, cudaStream_t /*stream*/) {
  return file(comm, {Kind::send, source(data), nullptr, count, type, ncclSum, peer});
}

ncclResult_t ncclRecv(void* data, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t /*stream*/) {
  return file(comm, {Kind::receive, nullptr, target(data), count, type, ncclSum, peer});
}

ncclResult_t ncclAllGather(const void* from, void* to, size_t count, ncclDataType_t type,
                           ncclComm_t comm, cudaStream_t /*stream*/) {
  return file(comm, {Kind::all_gather, source(from), target(to), count, type});
}

ncclResult_t ncclReduceScatter(const void* from, void* to, size_t count, ncclDataType_t type,
                               ncclRedOp_t operation, ncclComm_t comm, cudaStream_t /*stream*/) {
  return file(comm, {Kind::reduce_scatter, source(from), target(to), count, type, operation});
}

ncclResult_t ncclAllReduce(const void* from, void* to, size_t count, ncclDataType_t type,
                           ncclRedOp_t operation, ncclComm_t comm, cudaStream_t /*stream*/) {
  return file(comm, {Kind::all_reduce, source(from), target(to), count, type, operation});
}

const optbench::comm::NcclFunctions& optbench::comm::nccl_functions() {
#define OPTBENCH_ADDRESS(name) &(name),
  static const NcclFunctions functions{OPTBENCH_NCCL_FUNCTIONS(OPTBENCH_ADDRESS)};
  return functions;
}

NcclRecord optbench::stand_in::take_nccl_record() {
  const std::lock_guard lock(mutex);
  return std::exchange(record, {});
}

void optbench::stand_in::break_next_nccl_operation() { breaks_next = true; }
