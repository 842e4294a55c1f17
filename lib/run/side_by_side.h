// Runs small cases on several threads, each by itself.
#pragma once

#include <condition_variable>
#include <functional>
#include <map>
#include <mutex>
#include <span>
#include <thread>

#include "lib/run/case_result.h"

namespace optbench::suite {

// Whether it is small, and shares nothing with another case: no child, GPU, trace or ranks.
bool can_run_beside_others(const Case& test);

class SideBySide {
 public:
  // Starts on the cases at `positions`, in order. `run` must not throw.
  SideBySide(std::vector<size_t> positions, int jobs,
             std::function<CaseResult(size_t position)> run);
  SideBySide(const SideBySide&) = delete;
  SideBySide& operator=(const SideBySide&) = delete;
  ~SideBySide();

  // Waits for it.
  CaseResult take(size_t position);

 private:
  void work();

  std::vector<size_t> positions_;
  std::function<CaseResult(size_t)> run_;
  std::mutex mutex_;
  std::condition_variable finished_;
  size_t next_ = 0;
  std::map<size_t, CaseResult> results_;
  std::vector<std::jthread> workers_;
};

}  // namespace optbench::suite
