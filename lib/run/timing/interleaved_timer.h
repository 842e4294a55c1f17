// Times several cases in turns, round after round, so that a drift in the machine's speed falls on
// all of them alike.
#pragma once

#include <functional>
#include <list>
#include <map>

#include "lib/core/host/thread_pool.h"
#include "lib/run/case_result.h"
#include "lib/run/timing/timed_case.h"

namespace optbench::run {

// Under MPI, every process makes the same calls.
class InterleavedTimer {
 public:
  explicit InterleavedTimer(const RunOptions& options) : options_(options) {}

  bool empty() const { return entries_.empty(); }
  // Sets the result's case up for timing. The result must live until it is released. A case that
  // cannot be set up becomes a skip or an error.
  void add(CaseResult& result, std::shared_ptr<subject::Interpreter> python);
  // With 0 rounds, the timer chooses their number. It does nothing if every case has been timed.
  void run_rounds(int rounds, const std::function<void(int round)>& on_round);
  // Frees the cases that `leaves` picks, and gives each result its timing or the reason for none.
  void release(const std::function<bool(const CaseResult&)>& leaves);

  // Whether the condition holds in every process. It also serves as a barrier.
  bool on_all_processes(bool holds) const;

 private:
  struct Entry {
    CaseResult* result;
    Case test;  // with the loss scale that the timing starts from
    RunOptions options;
    std::unique_ptr<TimedCase> timed = nullptr;  // null in a process that takes no part
    std::vector<float> state = {};               // a sample, after the last step
    std::string invalid_because = {};            // why its times must not be reported
    bool has_failed = false;
  };
  struct Device;
  using Devices = std::map<std::string, std::unique_ptr<Device>>;  // by back end

  Devices open_devices() const;
  void attempt(Entry& entry, const std::function<void()>& work) const;
  subject::StepTimes step_of(Entry& entry, Device* device, bool flushes, bool& throttled) const;
  subject::StepTimes roofline_of(Entry& entry, Device* device, bool flushes,
                                 ThreadPool& pool) const;

  const RunOptions& options_;
  std::list<Entry> entries_;
  int64_t next_round_ = 0;
  bool has_newcomer_ = false;
};

}  // namespace optbench::run
