// What the checks of one run found.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "lib/core/precision.h"

namespace optbench::verify {

enum class Status : uint8_t { pass, fail, xfail, skip, error };
std::string_view name_of(Status status);

// In place of an index, for a failure that is of no one element.
inline constexpr int64_t kWholeTensor = -1;

// One value that was wrong. `tensor` is empty for a value of the whole step, such as the norm.
struct Failure {
  int64_t step = 0;
  int rank = 0;
  std::string tensor;
  int64_t index = 0;
  std::string state;
  double expected = 0;
  double actual = 0;
  std::optional<double> bound;
  std::optional<int> against = std::nullopt;  // the rank that has the expected value, if one has

  bool has_index() const { return !tensor.empty() && index != kWholeTensor; }
};

struct CheckResult {
  std::string name;
  std::string kind;
  Status status = Status::skip;
  double value = 0;
  double limit = 0;
  int64_t compared = 0;
  std::string reason;
  std::optional<Failure> failure;
  std::string expectation;  // why its suite expects it to fail, if it does
  std::string cause = {};   // of a failure, where the check looks for one
  // A recorded job may fail one check in several ways. Each of these is "reason: cause".
  std::vector<std::string> other_faults = {};
};

inline constexpr std::string_view kNoKnownCause = "no known cause fits";

// The only way to a pass: something was compared, and value <= limit, which NaN is not.
CheckResult judge(std::string name, double value, double limit, int64_t compared);

// Shares of all the updates of one state.
struct Causes {
  double stalled = 0;          // the stored value got no nearer to the new one
  double underflowed = 0;      // a value that is not zero was stored as zero
  double saturated = 0;        // a value left the format's range
  std::optional<double> bias;  // of the final magnitudes against the FP32 run's; moments only
};

struct DriftMetrics {
  double update_error = 0;
  std::vector<std::pair<std::string, Causes>> causes;  // for each state, then for "grad"
};

struct Drift {
  DriftMetrics overall;
  std::vector<std::pair<std::string, DriftMetrics>> tensors;
  std::vector<std::pair<int64_t, double>> curve;  // update_error after each sampled step
  bool is_lossy = false;                          // some state or gradient is narrower than fp32
  bool has_lossy_state = false;
  bool is_short = false;   // its lossy state had fewer updates than its horizon
  int64_t next_steps = 0;  // the length of a run that may settle it; 0 if this run did
};

// One run that a lossy format's drift was measured on: the case's own, or a probe.
struct DriftRun {
  std::string grads;  // the pattern's name, or the trace's folder
  int64_t steps = 0;
  int64_t elements = 0;
  int64_t resampled_from =
      0;  // the recorded steps that it drew from, if it is longer than they are
  bool is_probe = false;
  bool has_constant_lr = false;  // in place of the case's decay
  bool decided = false;          // the case's drift check has this run's result
  // The largest update error that this run could call safe. Empty if it could call none safe.
  std::optional<double> safe_up_to = std::nullopt;
  CheckResult check = {};
  Drift drift = {};
};

struct LossPoint {
  int64_t step = 0;
  // Means since the point before.
  double loss = 0;
  double unquantised = 0;
};

struct Training {
  double first_loss = 0;
  // Means over the last tenth of the run.
  double final_loss = 0;
  double loss_gap = 0;  // above the unquantised run's
  std::vector<LossPoint> curve;
};

// Of a trace's last step.
struct Coverage {
  int64_t tensors = 0;
  int64_t elements = 0;  // of the logical tensors
  int64_t saved = 0;
};

struct Findings {
  std::vector<CheckResult> checks;
  std::vector<std::string> warnings;
  // Why the question was not answered, although no check may have failed.
  std::string no_verdict;
  // What was checked, and "what was not (why)", beyond what the checks and the warnings say.
  std::vector<std::string> checked;
  std::vector<std::string> unchecked;
  std::vector<std::string> notes;    // facts of a job that may well be meant
  std::vector<std::string> allowed;  // what would have failed, but for --allow
  // Why bits may differ from one rank's, and what they are held to instead.
  std::vector<std::string> exceptions;
  bool differs_from_one_rank = false;  // in what its state's scales cover
  std::string formula;  // which library's it follows, for another optimizer than ours
  std::optional<Coverage> coverage;
  std::optional<Drift> drift;  // of the case's own run
  std::vector<DriftRun> drift_runs;
  std::optional<Training> training;
  std::optional<double> first_grad_norm;
  double final_loss_scale = 1;
  int64_t skipped_steps = 0;
  int64_t clipped_steps = 0;
  int64_t non_finite_weights = 0;
};

}  // namespace optbench::verify
