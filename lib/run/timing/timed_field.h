// The cases that are set up at one time, and so can take turns.
#pragma once

#include <functional>
#include <list>
#include <map>

#include "lib/core/host/thread_pool.h"
#include "lib/run/case_result.h"
#include "lib/run/timing/timed_case.h"

namespace optbench::suite {

// In a job, every process makes the same calls.
class TimedField {
 public:
  explicit TimedField(const RunOptions& options) : options_(options) {}

  bool empty() const { return entries_.empty(); }
  // The result must outlive the entry. A case that cannot be set up becomes a skip or an error.
  void add(CaseResult& result, std::shared_ptr<subject::Interpreter> python);
  // 0 rounds: it chooses. It does nothing if each entry has been timed already.
  void run_rounds(int rounds, const std::function<void(int round)>& on_round);
  // Gives those results their timings, or the reason why they have none.
  void release(const std::function<bool(const CaseResult&)>& leaves);

  // Whether it holds in every process.
  bool everywhere(bool holds) const;

 private:
  struct Entry {
    CaseResult* result;
    Case test;  // as it is timed
    RunOptions options;
    std::unique_ptr<TimedCase> timed = nullptr;  // null in a process that takes no part
    std::vector<float> state = {};               // a sample, after the last step
    std::string doubt = {};                      // why its times are not to be believed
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

}  // namespace optbench::suite
