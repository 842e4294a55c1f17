// Compares arrays of two trace files, on the elements that both hold.
#pragma once

#include "lib/core/host/thread_pool.h"
#include "lib/step/trace/trace_file.h"
#include "lib/verify/mismatches.h"

namespace optbench::verify {

struct SavedValues {
  const subject::TraceFile& file;
  size_t tensor;
  subject::TraceArray array;
};

struct SavedDifference {
  int64_t compared = 0;
  int64_t wrong = 0;
  Failure first;  // at the actual file's step and rank
  double squared_error = 0;
  double squared_expected = 0;
  double squared_actual = 0;
  // Whether every actual value is zero, or the expected one rounded to that dtype.
  bool is_zeroed = true;
  bool is_bf16_rounding = true;
  bool is_fp16_rounding = true;

  // One wrong value that is not an element of an array, such as a count, a digest or a sum.
  static SavedDifference of_one(Failure failure) {
    return {1, 1, std::move(failure), 0, 0, 0, false, false, false};
  }
};

// Compares bit for bit. `state` names the array in the failure.
SavedDifference compare_saved(const SavedValues& expected, const SavedValues& actual,
                              const std::string& state, ThreadPool& pool);

// A bitwise check's result over many comparisons. The first that differs is its failure.
class SavedVerdict {
 public:
  // Gives true if this comparison is the first that differs.
  bool add(const SavedDifference& difference);
  void add_count(const subject::StepHeader& header, const std::string& tensor,
                 const std::string& state, int64_t expected, int64_t actual,
                 const std::string& why);
  bool has_result() const { return total_.compared > 0 || total_.first; }
  CheckResult result(const std::string& check) const;

  std::string cause;

 private:
  Mismatches::Total total_;
};

}  // namespace optbench::verify
