// The NCCL communicators are non-blocking: only those can be aborted safely, and no call then hangs
// on a lost rank. A call may return while still in progress, and must settle before the next.
#include "lib/comm/nccl.h"

#include <fmt/format.h>

#include <utility>

#include "lib/backend/cuda_calls.h"
#include "lib/comm/host_values.h"
#include "lib/comm/nccl_functions.h"

namespace optbench::comm {
namespace {

ncclConfig_t non_blocking() {
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.blocking = 0;
  return config;
}

std::pair<ncclDataType_t, ncclRedOp_t> operation_of(Reduction reduction) {
  if (reduction == Reduction::max_uint32) return {ncclUint32, ncclMax};
  if (reduction == Reduction::sum_fp32) return {ncclFloat32, ncclSum};
  return {reduction == Reduction::sum_bf16 ? ncclBfloat16 : ncclFloat16, ncclSum};
}

class NcclCommunicator final : public Communicator {
 public:
  NcclCommunicator(Group host, const backend::CudaOptions& options, std::shared_ptr<bool> failed)
      : Communicator(host->membership()),
        host_(std::move(host)),
        options_(options),
        stream_(static_cast<cudaStream_t>(options.stream)),
        failed_(std::move(failed)) {}

  // Finalising is skipped while an exception unwinds, since the peers may never finalise too.
  ~NcclCommunicator() override {
    if (handle_ == nullptr) return;
    try {
      if (!*failed_ && std::uncaught_exceptions() == 0) {
        guarded([&] { settle("the end of NCCL", nccl_.ncclCommFinalize(handle_)); });
        nccl_.ncclCommDestroy(std::exchange(handle_, nullptr));
      }
    } catch (const std::exception&) {
      // The host communicator has recorded the failure, and throws it at its next call.
    }
    abort_handle();
  }

  void connect(const ncclUniqueId& id) {
    guarded([&] {
      ncclConfig_t config = non_blocking();
      settle("the start of NCCL",
             nccl_.ncclCommInitRankConfig(&handle_, size(), id, rank(), &config));
    });
  }

  std::string kind() const override { return "nccl"; }
  Communicator& host() override { return *host_; }

  Group split(const std::string& name, int color, int key) override {
    std::shared_ptr<NcclCommunicator> part;
    guarded([&] {
      if (Group host = host_->split(name, color, key))
        part = std::make_shared<NcclCommunicator>(std::move(host), options_, failed_);
      // NCCL writes the new handle later, from a thread of its own.
      split_handle_ = nullptr;
      ncclConfig_t config = non_blocking();
      settle("the split into " + name,
             nccl_.ncclCommSplit(handle_, part ? color : NCCL_SPLIT_NOCOLOR, key, &split_handle_,
                                 &config));
      if (!part) return;
      part->handle_ = split_handle_;
      part->settle("the start of NCCL", ncclInProgress);
    });
    return part;
  }

  void exchange(std::string_view what, std::span<const Message> sends,
                std::span<const Message> receives) override {
    if (sends.empty() && receives.empty()) return guarded([&] { meet_threads(what); });
    run(what, [&] {
      // A group must be ended even after an error within it.
      ncclResult_t result = nccl_.ncclGroupStart();
      const auto post_all = [&](std::span<const Message> messages, auto post) {
        for (const Message& message : messages) {
          if (!is_error(result))
            result = post(message.data, message.bytes, ncclUint8, message.peer, handle_, stream_);
        }
      };
      post_all(sends, nccl_.ncclSend);
      post_all(receives, nccl_.ncclRecv);
      const ncclResult_t ended = nccl_.ncclGroupEnd();
      return is_error(result) ? result : ended;
    });
  }

  void all_gather(std::string_view what, void* data, size_t part_bytes) override {
    run(what, [&] {
      return nccl_.ncclAllGather(own_part(data, part_bytes), data, part_bytes, ncclUint8, handle_,
                                 stream_);
    });
  }

  void reduce_scatter(std::string_view what, void* data, size_t part_count,
                      Reduction reduction) override {
    run(what, [&] {
      const auto [type, operation] = operation_of(reduction);
      return nccl_.ncclReduceScatter(data, own_part(data, bytes_of(reduction, part_count)),
                                     part_count, type, operation, handle_, stream_);
    });
  }

  void all_reduce(std::string_view what, void* data, size_t count, Reduction reduction) override {
    run(what, [&] {
      const auto [type, operation] = operation_of(reduction);
      return nccl_.ncclAllReduce(data, data, count, type, operation, handle_, stream_);
    });
  }

  void wait_until(std::string_view what, const std::function<bool()>& done) override {
    guarded([&] { host_->wait_until(what, done); });
  }

  std::string abort(const std::string& cause) override {
    *failed_ = true;
    std::string first_cause = host_->abort(cause);
    abort_handle();
    return first_cause;
  }

 private:
  static bool is_error(ncclResult_t result) {
    return result != ncclSuccess && result != ncclInProgress;
  }

  void* own_part(void* data, size_t part_bytes) const {
    return bytes_at(data) + static_cast<size_t>(rank()) * part_bytes;
  }

  void abort_handle() {
    if (handle_ != nullptr) nccl_.ncclCommAbort(std::exchange(handle_, nullptr));
  }

  // Runs `work`, and aborts NCCL if it throws. Otherwise a kernel that waits for a lost peer would
  // never end, and would block the stream and every cudaFree.
  template <class Work>
  void guarded(Work work) {
    if (*failed_) throw RankError(host_->abort("NCCL was used after a failure"));
    try {
      const backend::DeviceScope scope(options_.device);
      work();
    } catch (const std::exception& error) {
      throw RankError(abort(error.what()));
    }
  }

  // Whether the communicator has no call in progress. Throws if NCCL reports an error.
  bool is_settled(std::string_view what, ncclResult_t result = ncclSuccess) const {
    ncclResult_t state = result;
    if (!is_error(result)) result = nccl_.ncclCommGetAsyncError(handle_, &state);
    if (is_error(result) || is_error(state)) {
      throw ResourceError(fmt::format("NCCL gave an error in {}: {}", describe(what),
                                      nccl_.ncclGetErrorString(is_error(result) ? result : state)));
    }
    return state == ncclSuccess;
  }

  void settle(std::string_view what, ncclResult_t result) {
    host_->wait_until(what, [&] { return is_settled(what, result); });
  }

  // A call such as cudaFree can wait for every GPU of its process. If a thread made one while a
  // peer's kernel waited for that thread, neither would go on. So ranks that are threads all arrive
  // before any of them launches.
  void meet_threads(std::string_view what) {
    if (host_->kind() == "threads") wait_for_all(*host_, what);
  }

  template <class Call>
  void run(std::string_view what, Call call) {
    guarded([&] {
      meet_threads(what);
      settle(what, call());
      host_->wait_until(what, [&] {
        const cudaError_t status = cudaStreamQuery(stream_);
        if (status != cudaErrorNotReady) backend::check_cuda(status, "finish a collective");
        return is_settled(what) && status == cudaSuccess;
      });
    });
  }

  const NcclFunctions& nccl_ = nccl_functions();
  Group host_;
  backend::CudaOptions options_;
  cudaStream_t stream_;
  std::shared_ptr<bool> failed_;  // shared with the groups split from this one
  ncclComm_t handle_ = nullptr;
  ncclComm_t split_handle_ = nullptr;
};

}  // namespace

std::string nccl_problem() { return resource_problem(nccl_functions); }

Group make_nccl_communicator(Group bootstrap, const backend::CudaOptions& options) {
  if (!bootstrap) throw InputError("NCCL needs a group to start over");
  backend::CudaOptions where = options;
  ncclUniqueId id{};
  all_or_none(*bootstrap, "the loading of NCCL", [&] {
    if (const std::string problem = nccl_problem(); !problem.empty())
      throw ResourceError("cannot use NCCL: " + problem);
    where.device = backend::chosen_or_current(options.device);
    if (bootstrap->rank() == 0 && nccl_functions().ncclGetUniqueId(&id) != ncclSuccess)
      throw ResourceError("NCCL cannot make an id; set NCCL_DEBUG=WARN to see why");
  });
  id = gather_values(*bootstrap, "NCCL's id", id).front();
  auto group =
      std::make_shared<NcclCommunicator>(std::move(bootstrap), where, std::make_shared<bool>());
  group->connect(id);
  return group;
}

}  // namespace optbench::comm
