// Waits with a deadline, and when a wait fails finds out which rank is lost.
#pragma once

#include <mpi.h>

#include <array>
#include <map>
#include <optional>
#include <thread>

#include "lib/comm/timeout_budget.h"

namespace optbench::comm {

// A watchdog for the few MPI calls that cannot be polled. If it is not destroyed in time, the
// process exits, and the launcher ends the rest of the job.
using Deadline = std::jthread;
Deadline start_deadline(const TimeoutBudget& patience, const std::string& what);

// A rank that fails or times out sends a note to ranks 0 and 1, on a dedicated communicator. Those
// two send a note to all ranks; each rank that is polling answers, and the silent ones are lost.
// Rank 1 takes part in case rank 0 is lost itself.
class MpiWatch {
 public:
  explicit MpiWatch(Seconds timeout);

  void wait_until(const std::string& what, const std::function<bool()>& done);
  Deadline while_blocked_in(const std::string& what) const;
  std::string abort(const std::string& cause);
  // Throws RankError unless `code`, an MPI call's result, is MPI_SUCCESS.
  void check(int code, const std::string& what);
  // Throws after a failure: pending requests then point to freed buffers, so MPI must not run on.
  void require_usable() const;
  bool has_failed() const { return failure_.has_value(); }
  // Aborts the whole job after a failure.
  [[noreturn]] void end_all(int status) const;
  void release();

 private:
  struct Note {
    bool is_cause;  // true: the text is an error; false: the collective that the sender waited in
    std::array<char, 1023> text;
  };

  bool read_notes();
  void send_notes(bool is_cause, const std::string& text);
  const std::string& diagnose_failure(bool is_cause, const std::string& text);
  std::string diagnosis(const std::string& own_wait) const;

  TimeoutBudget patience_;
  MPI_Comm notes_channel_ = MPI_COMM_NULL;
  int rank_ = 0;
  int size_ = 0;
  Note sent_{};
  std::map<int, Note> notes_;  // by sender
  std::optional<std::string> failure_;
};

}  // namespace optbench::comm
