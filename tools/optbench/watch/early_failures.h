// Shows a job's failures on standard error while the job is still running.
#pragma once

#include <sys/types.h>

#include <filesystem>

#include "tools/optbench/saved_run_checker.h"

namespace optbench::cli {

// It judges in a process of its own, so that it can be ended at any moment, and so that running out
// of memory there does not end the watch. It is only a preview: if it cannot start, nothing is
// said.
class EarlyFailures {
 public:
  EarlyFailures(const std::filesystem::path& folder, int64_t watch, const SavedRunChecker& checker);
  EarlyFailures(const EarlyFailures&) = delete;
  EarlyFailures& operator=(const EarlyFailures&) = delete;
  ~EarlyFailures();

 private:
  pid_t process_ = -1;
};

}  // namespace optbench::cli
