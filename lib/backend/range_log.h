// Times a back end's ranges. A Clock has mark(index), and seconds(first, last) between two marks.
#pragma once

#include <utility>
#include <vector>

#include "lib/backend/backend.h"

namespace optbench::backend {

template <class Clock>
class RangeLog {
 public:
  explicit RangeLog(Clock clock = {}) : clock_(std::move(clock)) {}

  void start() {
    names_.clear();
    open_.clear();
    is_on_ = true;
  }

  void begin(const char* name) {
    if (!is_on_) return;
    open_.push_back(names_.size());
    names_.push_back(name);
    clock_.mark(2 * open_.back());
  }

  void end() {
    if (open_.empty()) return;
    clock_.mark(2 * open_.back() + 1);
    open_.pop_back();
  }

  std::vector<TimedRange> stop() {
    while (!open_.empty()) end();
    std::vector<TimedRange> timed;
    if (!std::exchange(is_on_, false)) return timed;
    for (size_t range = 0; range < names_.size(); ++range)
      timed.push_back({names_[range], clock_.seconds(2 * range, 2 * range + 1)});
    return timed;
  }

 private:
  Clock clock_;
  bool is_on_ = false;
  std::vector<const char*> names_;  // range i lasts from mark 2i to mark 2i + 1
  std::vector<size_t> open_;        // the ranges that have not ended, the innermost last
};

}  // namespace optbench::backend
