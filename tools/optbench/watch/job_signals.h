// Gives a watched job the signals, and the dispositions, that it would have had with no watch.
#pragma once

#include <sys/types.h>

#include <chrono>
#include <csignal>
#include <optional>
#include <string>

namespace optbench::cli {

// Ignores a signal or restores its default in this process, and remembers what was inherited.
void set_own_disposition(int number, sighandler_t disposition);

// As "SIGKILL".
std::string name_of_signal(int number);

// Blocks SIGINT, SIGTERM, SIGHUP, SIGQUIT, SIGUSR1, SIGUSR2 and SIGCHLD for the rest of the
// program, so it must be made before any thread.
//
// The job shares this process's group, or it could not use the terminal. So a signal to the group,
// such as Ctrl-C or killpg, reaches the job by itself, while one to this process alone must be
// passed on. The receiver cannot tell the two apart. A witness can: an idle process in the group
// that blocks these signals, and so has one pending only if it was sent to the whole group.
class JobSignals {
 public:
  JobSignals();
  JobSignals(const JobSignals&) = delete;
  JobSignals& operator=(const JobSignals&) = delete;
  ~JobSignals();

  // For a child between fork and exec: restores the mask and dispositions that were inherited.
  void restore_inherited() const;
  // Passes signals on until the job has ended, and returns its wait status.
  int relay_until_end(pid_t job);
  // Waits for SIGINT, SIGTERM or SIGQUIT, unless it was ignored at the start, and gives its number.
  std::optional<int> await_request_to_stop(std::chrono::milliseconds time) const;

 private:
  // Starts a fresh witness, and gives the old one's pending signals; none if it had no witness.
  std::optional<uint64_t> replace_witness();
  void relay(const siginfo_t& first, pid_t job);

  sigset_t relayed_{};
  sigset_t inherited_mask_{};
  pid_t witness_ = -1;
  int witness_input_ = -1;  // the witness ends when this is closed, as it is if the watch is killed
};

}  // namespace optbench::cli
