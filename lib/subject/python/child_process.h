// A program that answers lines of text, and may crash or hang.
#pragma once

#include <sys/types.h>

#include <string>
#include <vector>

#include "lib/comm/patience.h"
#include "lib/core/temporary_folder.h"

namespace optbench::subject {

// The child has a socket as descriptor 3, and its own output goes to a file. When that socket
// closes, the child is to end its own workers and exit: that works even if this process is killed.
// A child that does not is killed with its process group, when this object ends.
class ChildProcess {
 public:
  // Throws ResourceError.
  explicit ChildProcess(const std::vector<std::string>& command);
  ChildProcess(const ChildProcess&) = delete;
  ChildProcess& operator=(const ChildProcess&) = delete;
  ~ChildProcess() { end(); }

  // Sends a line and gives the next. If the child dies or takes too long, it is ended, and a
  // ResourceError says how, with the last of its output. `doing` is as "during step 3".
  std::string ask(const std::string& line, comm::Seconds timeout, const std::string& doing);
  // Stops it until the next question, so that threads that spin after their work take no core.
  void pause() const;
  bool is_alive() const { return pid_ > 0; }

  // For a process that is about to exit without unwinding: ends every child, and waits for that. A
  // thread that then starts or ends a child waits for good.
  static void end_all();

 private:
  // Has the child end its workers and exit, and leaves it to be reaped.
  void hang_up() const;
  // Gives its wait status.
  int end();
  [[noreturn]] void fail(const std::string& what, const std::string& doing) const;

  TemporaryFolder folder_;
  pid_t pid_ = 0;
  int socket_ = -1;
};

}  // namespace optbench::subject
