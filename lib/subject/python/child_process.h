// A child process that answers one line of text with another, and that may crash or hang.
#pragma once

#include <sys/types.h>

#include <string>
#include <vector>

#include "lib/comm/timeout_budget.h"
#include "lib/core/temporary_folder.h"

namespace optbench::subject {

// The child gets a socket as descriptor 3, and its output goes to a file. When the socket closes,
// the child must end its workers and exit, which works even if this process is killed. The
// destructor kills the process group of a child that does not.
class ChildProcess {
 public:
  // `title` names the process in messages. Throws ResourceError if it cannot be started.
  ChildProcess(const std::vector<std::string>& command, std::string title);
  ChildProcess(const ChildProcess&) = delete;
  ChildProcess& operator=(const ChildProcess&) = delete;
  ~ChildProcess() { end(); }

  // Sends a line and returns the answer. If the child dies or times out, it is ended, and the
  // ResourceError quotes its last output. `doing` completes that message, as in "during step 3".
  std::string ask(const std::string& line, comm::Seconds timeout, const std::string& doing);
  // Suspends the child until the next ask(), so that its spinning threads take no core.
  void pause() const;
  bool is_alive() const { return pid_ > 0; }

  // Ends every child and waits, for a process that is about to exit without unwinding. The lock is
  // never released, so a thread that then starts or ends a child blocks forever.
  static void end_all();

 private:
  // Closes the socket and waits for the child to exit, then kills its group. Does not reap it.
  void hang_up() const;
  // Ends and reaps the child, and returns its wait status.
  int end();
  [[noreturn]] void fail(const std::string& what, const std::string& doing) const;

  std::string title_;
  TemporaryFolder folder_;
  pid_t pid_ = 0;
  int socket_ = -1;
};

}  // namespace optbench::subject
