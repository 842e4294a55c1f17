#include "lib/comm/mpi/watch.h"

#include <fmt/format.h>

#include <condition_variable>
#include <cstdio>
#include <cstdlib>

#include "lib/core/text.h"

namespace optbench::comm {
namespace {

constexpr int kDiagnosingRanks = 2;
constexpr int kNoVerdict = 3;  // an exit status

}  // namespace

// The limit is longer than a polled wait's, so that ranks which can name the lost one go first.
Deadline start_deadline(const TimeoutBudget& patience, const std::string& what) {
  return Deadline([limit = patience.wait + 2 * patience.grace, what](const std::stop_token& met) {
    std::mutex mutex;
    std::unique_lock lock(mutex);
    // The wait's own result may be false if the request comes just as it begins, so it is not used.
    std::condition_variable_any().wait_for(lock, met, limit, [] { return false; });
    if (met.stop_requested()) return;
    fmt::print(stderr, "optbench: a rank did not answer within {:.3g} s; {}\n",
               Seconds(limit).count(), what);
    std::_Exit(kNoVerdict);
  });
}

MpiWatch::MpiWatch(Seconds timeout) : patience_(timeout) {
  MPI_Comm_dup(MPI_COMM_WORLD, &notes_channel_);
  MPI_Comm_set_errhandler(notes_channel_, MPI_ERRORS_RETURN);
  MPI_Comm_rank(notes_channel_, &rank_);
  MPI_Comm_size(notes_channel_, &size_);
}

void MpiWatch::wait_until(const std::string& what, const std::function<bool()>& done) {
  require_usable();
  for (const Clock::time_point start = Clock::now(); !done();
       pause_between_polls(Clock::now() - start)) {
    if (read_notes() || Clock::now() - start > patience_.wait)
      throw RankError(diagnose_failure(false, what));
  }
}

Deadline MpiWatch::while_blocked_in(const std::string& what) const {
  return start_deadline(patience_, fmt::format("rank {} waited in {}", rank_, what));
}

std::string MpiWatch::abort(const std::string& cause) {
  return failure_ ? *failure_ : diagnose_failure(true, blame(rank_, cause));
}

void MpiWatch::check(int code, const std::string& what) {
  if (code == MPI_SUCCESS) return;
  std::array<char, MPI_MAX_ERROR_STRING> text{};
  int length = 0;
  MPI_Error_string(code, text.data(), &length);
  throw RankError(abort(fmt::format("MPI gave an error in {}: {}", what, text.data())));
}

void MpiWatch::require_usable() const {
  if (failure_) throw RankError(*failure_);
}

void MpiWatch::end_all(int status) const {
  // Rank 0 reports. If it does not end the job in time, rank 1 says what is known.
  std::this_thread::sleep_for(rank_ == 0 ? Clock::duration()
                                         : patience_.grace * (rank_ == 1 ? 3 : 4) / 2);
  if (rank_ == 1) fmt::print(stderr, "optbench: {}\n", printable(failure_.value()));
  std::fflush(nullptr);
  const int code = rank_ == 0 && status != 0 ? status : kNoVerdict;
  MPI_Abort(MPI_COMM_WORLD, code);
  std::_Exit(code);
}

void MpiWatch::release() { MPI_Comm_free(&notes_channel_); }

// Receives the notes that are waiting, and returns whether any note has ever come.
bool MpiWatch::read_notes() {
  for (int waiting = 1; waiting != 0;) {
    MPI_Status status;
    if (MPI_Iprobe(MPI_ANY_SOURCE, 0, notes_channel_, &waiting, &status) != MPI_SUCCESS ||
        waiting == 0)
      break;
    MPI_Recv(&notes_[status.MPI_SOURCE], sizeof(Note), MPI_BYTE, status.MPI_SOURCE, 0,
             notes_channel_, MPI_STATUS_IGNORE);
  }
  return !notes_.empty();
}

void MpiWatch::send_notes(bool is_cause, const std::string& text) {
  sent_.is_cause = is_cause;
  text.copy(sent_.text.data(), sent_.text.size() - 1);
  for (int peer = 0; peer < (rank_ < kDiagnosingRanks ? size_ : kDiagnosingRanks); ++peer) {
    MPI_Request request = MPI_REQUEST_NULL;
    if (peer != rank_ &&
        MPI_Isend(&sent_, sizeof sent_, MPI_BYTE, peer, 0, notes_channel_, &request) == MPI_SUCCESS)
      MPI_Request_free(&request);
  }
}

const std::string& MpiWatch::diagnose_failure(bool is_cause, const std::string& text) {
  send_notes(is_cause, text);
  notes_[rank_] = sent_;
  for (const Clock::time_point start = Clock::now(); Clock::now() - start < patience_.grace;
       pause_between_polls(Clock::now() - start)) {
    read_notes();
    if (rank_ == 0 && std::ssize(notes_) == size_) break;
  }
  return failure_.emplace(diagnosis(text));
}

std::string MpiWatch::diagnosis(const std::string& own_wait) const {
  std::map<std::string, std::vector<int>> waiting;
  for (const auto& [rank, note] : notes_) {
    if (note.is_cause) return note.text.data();
    waiting[note.text.data()].push_back(rank);
  }
  if (rank_ >= kDiagnosingRanks)
    return fmt::format("a rank was lost while rank {} waited in {}", rank_, own_wait);
  std::vector<int> silent;
  for (int rank = 0; rank < size_; ++rank) {
    if (!notes_.contains(rank)) silent.push_back(rank);
  }
  std::string text = silent.empty() ? "no rank can go on"
                                    : fmt::format("{} did not answer within {:.3g} s",
                                                  rank_list(silent), patience_.waited_seconds());
  for (const auto& [what, ranks] : waiting)
    text += fmt::format("; {} waited in {}", rank_list(ranks), what);
  return text;
}

}  // namespace optbench::comm
