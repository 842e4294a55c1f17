// Judges whole tensors, one step at a time, and keeps what they have shown.
#pragma once

#include <map>
#include <mutex>
#include <set>

#include "lib/verify/matrix/departures.h"
#include "lib/verify/matrix/matrix_test.h"

namespace optbench::verify {

class MatrixVerdict {
 public:
  // What one rank has found. It has only texts and numbers, so that ranks can exchange it.
  struct Summary {
    int64_t judged = 0;  // tensors, counted once for each step
    int64_t wrong = 0;
    int64_t elements = 0;
    double worst = 0;
    std::optional<Failure> failure = std::nullopt;
    std::string reason = {};
    std::string cause = {};
  };

  // With `seeks_gaps`, it also finds out which departures the steps rule out.
  explicit MatrixVerdict(bool seeks_gaps) : seeks_gaps_(seeks_gaps) {}

  // From any thread. It gives what an honest optimizer would lose to the weights' rounding.
  UpdateSizes judge(MatrixStep step);
  // From any thread: a fault that a part of a tensor shows. A whole tensor's failure says more.
  void add_fault(const Failure& place, std::string_view cause);

  Summary summary() const;
  // Says what the judged steps leave open of the variant that these tensors have, and gives false
  // if that is everything.
  bool add_gaps(const std::string& variant, const std::vector<std::string>& tensors,
                Findings& findings) const;
  void add_warnings(Findings& findings) const;

 private:
  // Of one variant, by their words: the departures that applied to a step, with their aspects; and
  // those that a step ruled out.
  struct Departures {
    std::map<std::string, std::string_view> tried;
    std::set<std::string> ruled_out;
  };

  void try_departures(const MatrixStep& step, const MuonFormula& passed, const MatrixTest& test);
  void keep_failure(MatrixStep step, const MatrixFit& fit);

  bool seeks_gaps_;
  std::mutex mutex_;
  Summary summary_;
  std::map<std::string, Departures> variants_;
  std::set<std::string_view> untestable_;  // the reasons
  std::set<std::string> collapsed_;        // tensors whose norm was under eps
  std::optional<std::pair<Failure, std::string_view>> first_fault_;
  // The earliest and smallest that failed, whatever the threads' timing.
  std::map<std::tuple<int64_t, size_t, std::string>, std::pair<MatrixStep, MatrixFit>> failures_;
};

}  // namespace optbench::verify
