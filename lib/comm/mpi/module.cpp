// The MPI communicator. Every collective is started without blocking and then polled: that allows a
// timeout, and a blocking call spins when ranks outnumber cores.
#include <mpi.h>

#include <algorithm>
#include <climits>
#include <cstring>
#include <numeric>

#include "lib/comm/host_reduction.h"
#include "lib/comm/mpi.h"
#include "lib/comm/mpi/watch.h"
#include "lib/core/errors.h"

namespace optbench::comm {
namespace {

// A launcher may be slow to start its ranks, so start-up gets this long under any timeout.
constexpr Seconds kLeastToStart{60};
// MPI 3 counts elements in an int, so longer messages are sent in parts.
constexpr size_t kLongestMessage = size_t{1} << 30;

int as_count(size_t count, size_t parts = 1) {
  if (count > INT_MAX / parts)
    throw ResourceError("MPI takes fewer than 2^31 elements at a time; use comm::for_backend");
  return static_cast<int>(count);
}

template <Reduction kReduction>
// NOLINTNEXTLINE(readability-non-const-parameter): the signature is MPI's
void apply(void* other, void* into, int* count, MPI_Datatype* /*type*/) {
  reduce_into(kReduction, into, other, static_cast<size_t>(*count));
}

// What all groups of a job share.
struct Session {
  explicit Session(Seconds timeout) : watch(timeout) {
    MPI_Op_create(&apply<Reduction::sum_bf16>, 1, &sum_bf16);
    MPI_Op_create(&apply<Reduction::sum_fp16>, 1, &sum_fp16);
  }

  std::pair<MPI_Datatype, MPI_Op> operation(Reduction reduction) const {
    if (reduction == Reduction::sum_fp32) return {MPI_FLOAT, MPI_SUM};
    if (reduction == Reduction::max_uint32) return {MPI_UINT32_T, MPI_MAX};
    return {MPI_UINT16_T, reduction == Reduction::sum_bf16 ? sum_bf16 : sum_fp16};
  }

  MpiWatch watch;
  MPI_Op sum_bf16 = MPI_OP_NULL;
  MPI_Op sum_fp16 = MPI_OP_NULL;
  bool finished = false;
};

class MpiCommunicator final : public Communicator {
 public:
  MpiCommunicator(std::shared_ptr<Session> session, MPI_Comm handle, Membership members)
      : Communicator(std::move(members)), session_(std::move(session)), handle_(handle) {
    MPI_Comm_set_errhandler(handle_, MPI_ERRORS_RETURN);
  }

  ~MpiCommunicator() override {
    if (session_->finished || session_->watch.has_failed()) return;
    const Deadline deadline = session_->watch.while_blocked_in(describe("the end of a group"));
    MPI_Comm_free(&handle_);
  }

  std::string kind() const override { return "mpi"; }

  Group split(const std::string& name, int color, int key) override {
    Membership part = agree_on_split(name, color, key);
    MPI_Comm handle = MPI_COMM_NULL;
    const Deadline deadline = session_->watch.while_blocked_in(describe("the split into " + name));
    session_->watch.check(MPI_Comm_split(handle_, color < 0 ? MPI_UNDEFINED : color, key, &handle),
                          describe("a split"));
    if (color < 0) return nullptr;
    return std::make_shared<MpiCommunicator>(session_, handle, std::move(part));
  }

  void exchange(std::string_view what, std::span<const Message> sends,
                std::span<const Message> receives) override {
    const auto post_all = [&](std::span<const Message> messages, auto post) {
      for (const Message& message : messages) {
        for (size_t at = 0; at < message.bytes; at += kLongestMessage) {
          start(what, [&](MPI_Request* request) {
            return post(bytes_at(message.data) + at,
                        as_count(std::min(kLongestMessage, message.bytes - at)), MPI_BYTE,
                        message.peer, 0, handle_, request);
          });
        }
      }
    };
    post_all(receives, &MPI_Irecv);
    post_all(sends, &MPI_Isend);
    finish(what);
  }

  void all_gather(std::string_view what, void* data, size_t part_bytes) override {
    start(what, [&](MPI_Request* request) {
      return MPI_Iallgather(MPI_IN_PLACE, 0, MPI_BYTE, data, as_count(part_bytes), MPI_BYTE,
                            handle_, request);
    });
    finish(what);
  }

  void reduce_scatter(std::string_view what, void* data, size_t part_count,
                      Reduction reduction) override {
    const std::pair operation = session_->operation(reduction);
    std::vector<std::byte> own(bytes_of(reduction, part_count));
    start(what, [&](MPI_Request* request) {
      return MPI_Ireduce_scatter_block(data, own.data(),
                                       as_count(part_count, static_cast<size_t>(size())),
                                       operation.first, operation.second, handle_, request);
    });
    finish(what);
    std::copy(own.begin(), own.end(), bytes_at(data) + own.size() * static_cast<size_t>(rank()));
  }

  void all_reduce(std::string_view what, void* data, size_t count, Reduction reduction) override {
    const std::pair operation = session_->operation(reduction);
    start(what, [&](MPI_Request* request) {
      return MPI_Iallreduce(MPI_IN_PLACE, data, as_count(count), operation.first, operation.second,
                            handle_, request);
    });
    finish(what);
  }

  void wait_until(std::string_view what, const std::function<bool()>& done) override {
    session_->watch.wait_until(describe(what), done);
  }

  std::string abort(const std::string& cause) override { return session_->watch.abort(cause); }

 private:
  void check(int code, std::string_view what) {
    if (code != MPI_SUCCESS) session_->watch.check(code, describe(what));
  }

  template <class Call>
  void start(std::string_view what, Call call) {
    session_->watch.require_usable();
    check(call(&requests_.emplace_back(MPI_REQUEST_NULL)), what);
  }

  void finish(std::string_view what) {
    wait_until(what, [&] {
      int done = 0;
      check(MPI_Testall(static_cast<int>(requests_.size()), requests_.data(), &done,
                        MPI_STATUSES_IGNORE),
            what);
      return done != 0;
    });
    requests_.clear();
  }

  std::shared_ptr<Session> session_;
  MPI_Comm handle_;
  std::vector<MPI_Request> requests_;
};

class Job final : public MpiJob {
 public:
  explicit Job(Seconds timeout) {
    const Deadline deadline = start_deadline(TimeoutBudget(std::max(timeout, kLeastToStart)),
                                             "this one waited in the start of MPI");
    int was_started = 0;
    MPI_Initialized(&was_started);
    owns_mpi_ = was_started == 0;
    int provided = 0;
    if (owns_mpi_ &&
        MPI_Init_thread(nullptr, nullptr, MPI_THREAD_FUNNELED, &provided) != MPI_SUCCESS)
      throw ResourceError("cannot initialise MPI");
    session_ = std::make_shared<Session>(timeout);
    MPI_Comm handle = MPI_COMM_NULL;
    MPI_Comm_dup(MPI_COMM_WORLD, &handle);
    Membership members{"the world", 0, {}};
    int size = 0;
    MPI_Comm_rank(handle, &members.rank);
    MPI_Comm_size(handle, &size);
    members.world_ranks.resize(static_cast<size_t>(size));
    std::iota(members.world_ranks.begin(), members.world_ranks.end(), 0);
    world_ = std::make_shared<MpiCommunicator>(session_, handle, std::move(members));
  }

  Group world() const override { return world_; }

  std::string library() const override {
    std::array<char, MPI_MAX_LIBRARY_VERSION_STRING> text{};
    int length = 0;
    MPI_Get_library_version(text.data(), &length);
    std::replace(text.begin(), text.end(), '\t', ' ');
    return {text.data(), std::strcspn(text.data(), ",\n")};
  }

  void finish(int status) override {
    try {
      uint32_t unused = 0;
      world_->all_reduce("the end of the job", &unused, 1, Reduction::max_uint32);
    } catch (const RankError&) {
      session_->watch.end_all(status);
    }
    const Deadline deadline = session_->watch.while_blocked_in("the end of MPI");
    session_->finished = true;
    session_->watch.release();
    MPI_Op_free(&session_->sum_bf16);
    MPI_Op_free(&session_->sum_fp16);
    if (owns_mpi_) MPI_Finalize();
  }

 private:
  bool owns_mpi_ = false;
  std::shared_ptr<Session> session_;
  Group world_;
};

}  // namespace

MpiJob* optbench_start_mpi(double timeout_seconds) { return new Job(Seconds(timeout_seconds)); }

}  // namespace optbench::comm
