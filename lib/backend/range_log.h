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
    ranges_.clear();
    open_.clear();
    marks_ = 0;
    is_on_ = true;
  }

  void begin(const char* name) {
    if (!is_on_) return;
    open_.push_back(ranges_.size());
    ranges_.push_back({name, marks_, marks_});
    clock_.mark(marks_++);
  }

  void end() {
    if (!is_on_ || open_.empty()) return;
    clock_.mark(marks_);
    ranges_[open_.back()].last = marks_++;
    open_.pop_back();
  }

  std::vector<TimedRange> stop() {
    std::vector<TimedRange> timed;
    if (!std::exchange(is_on_, false)) return timed;
    for (const Range& range : ranges_)
      timed.push_back({range.name, clock_.seconds(range.first, range.last)});
    return timed;
  }

 private:
  struct Range {
    const char* name;
    size_t first;
    size_t last;
  };

  Clock clock_;
  bool is_on_ = false;
  size_t marks_ = 0;
  std::vector<Range> ranges_;
  std::vector<size_t> open_;
};

}  // namespace optbench::backend
