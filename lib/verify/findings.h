// What the checks of one run found.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "lib/core/precision.h"

namespace optbench::verify {

enum class Status : uint8_t { pass, fail, xfail, skip, error };
inline constexpr std::array kStatuses{Status::pass, Status::fail, Status::xfail, Status::skip,
                                      Status::error};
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
  std::optional<double> bound = std::nullopt;
  std::optional<int> against = std::nullopt;  // the rank that has the expected value, if one has

  bool has_index() const { return !tensor.empty() && index != kWholeTensor; }
};

struct CheckResult {
  std::string name;
  std::string kind;
  Status status = Status::skip;
  double value = 0;
  double limit = 0;
  int64_t compared = 0;  // the number of values that the check looked at
  std::string reason;
  std::optional<Failure> failure;
  std::string expectation;  // why its suite expects it to fail, if it does
  std::string cause = {};   // of a failure, where the check looks for one
  // A recorded job may fail one check in several ways. Each of these is "reason: cause".
  std::vector<std::string> other_faults = {};

  bool has_failed() const { return status == Status::fail || status == Status::xfail; }
};

inline constexpr std::string_view kNoKnownCause = "no known cause fits";

// The only way to a pass: something was compared, and value <= limit, which NaN is not.
CheckResult judge(std::string name, double value, double limit, int64_t compared);

// Why a state drifts. Each cause is a share of all the updates of that state.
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
  // If the run is longer than the trace that it replays, the number of steps that it drew from.
  int64_t resampled_from = 0;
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

// How much of the model a trace holds, at its last step.
struct Coverage {
  int64_t tensors = 0;
  int64_t elements = 0;  // of the logical tensors
  int64_t saved = 0;
};

// Something that a run did not check, although no check failed for it.
struct Unchecked {
  enum class Kind : uint8_t {
    absent,       // the run had no such thing, as when it never restarts; this is worth no warning
    no_evidence,  // the run had it, but gave the checks nothing to judge it by
    below_bound   // its effect is smaller than the step bound, so a fault in it would not show
  };

  std::string what;
  std::string why;
  Kind kind = Kind::absent;
  std::string warning = {};  // the sentence that warns of it; empty if it is absent

  // As the last lines of a run and the report's `not_checked` word it: "what (why)".
  std::string text() const;
};

// These two word the warning as "WHAT not checked: WHY" and as "WHAT not verified: WHY".
Unchecked not_checked(const std::string& what, const std::string& why);
Unchecked not_verified(const std::string& what, const std::string& why);

// Traces and stored reports hold warnings only as sentences. This reads one back, and is empty for
// a warning that is about something else.
std::optional<Unchecked> unchecked_in_stored(const std::string& warning);

// Appends `text`, unless it is empty or the list has it already.
void add_once(const std::string& text, std::vector<std::string>& texts);

struct Findings {
  // The result of the check with this name; null if that check did not run.
  const CheckResult* find(std::string_view name) const;
  CheckResult* find(std::string_view name);
  // Lists the item under `unchecked`, and under `warnings` if it has a warning.
  void add(Unchecked item);

  std::vector<CheckResult> checks;
  std::vector<std::string> warnings;
  // Why the question was not answered, although no check may have failed.
  std::string no_verdict;
  std::vector<std::string> checked;  // what was checked, beyond what the names of `checks` say
  std::vector<Unchecked> unchecked;
  std::vector<std::string> notes;    // facts of a job that may well be meant
  std::vector<std::string> allowed;  // what would have failed, but for --allow
  // Why bits may differ from one rank's, and what they are held to instead.
  std::vector<std::string> exceptions;
  // The scales of its state cover other elements than they would on one rank.
  bool differs_from_one_rank = false;
  std::string formula;  // whose order of operations gives the subject's bits, if not ours
  std::optional<Coverage> coverage;
  std::optional<Drift> drift;  // of the case's own run
  std::vector<DriftRun> drift_runs;
  std::optional<Training> training;
  std::optional<double> first_grad_norm;
  double final_loss_scale = 1;
  int64_t skipped_steps = 0;
  int64_t clipped_steps = 0;
  int64_t non_finite_weights = 0;
  std::vector<std::pair<int64_t, double>> grad_norms;  // of a recorded job's steps, before clipping
};

}  // namespace optbench::verify
