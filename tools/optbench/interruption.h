#pragma once

#include <functional>
#include <string>
#include <thread>

namespace optbench::cli {

// While an Interruption lives, SIGINT, SIGTERM or SIGHUP calls `on_signal` on a thread of its own,
// with the signal's name, and ends the process and its children with the status returned. The other
// threads run on meanwhile.
class Interruption {
 public:
  explicit Interruption(std::function<int(const std::string& signal)> on_signal);
  Interruption(const Interruption&) = delete;
  Interruption& operator=(const Interruption&) = delete;
  // Later signals are ignored, since what is left to do is to write the report.
  ~Interruption();

 private:
  std::thread watcher_;
};

}  // namespace optbench::cli
