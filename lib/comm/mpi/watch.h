// Waits with a deadline, and when a wait fails finds out which rank is lost.
#pragma once

#include <mpi.h>

#include <array>
#include <map>
#include <optional>

#include "lib/comm/mpi/deadline.h"

namespace optbench::comm {

// A rank in trouble sends a note to ranks 0 and 1, on a communicator kept for that. Those two then
// send one to all, each rank that is polling answers, and the silent ones are the lost ones. There
// are two in case rank 0 is among them.
class MpiWatch {
 public:
  explicit MpiWatch(Seconds timeout);

  void wait_until(const std::string& what, const std::function<bool()>& done);
  Deadline while_blocked_in(const std::string& what) const;
  std::string abort(const std::string& cause);
  // Throws RankError unless the call succeeded.
  void check(int code, const std::string& what);
  // After a failure, unfinished requests point to freed buffers, so MPI must make no progress.
  void require_usable() const;
  bool has_failed() const { return failure_.has_value(); }
  // After a failure: ends the job.
  [[noreturn]] void end_all(int status) const;
  void release();

 private:
  struct Note {
    bool is_cause;  // or else the text is what its sender was waiting in
    std::array<char, 1023> text;
  };

  bool read_notes();
  void send_notes(bool is_cause, const std::string& text);
  const std::string& hold_inquest(bool is_cause, const std::string& text);
  std::string finding(const std::string& own_wait) const;

  Patience patience_;
  MPI_Comm alarm_ = MPI_COMM_NULL;
  int rank_ = 0;
  int size_ = 0;
  Note sent_{};
  std::map<int, Note> notes_;  // by sender
  std::optional<std::string> failure_;
};

}  // namespace optbench::comm
