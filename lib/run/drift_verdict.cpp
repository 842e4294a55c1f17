#include "lib/run/drift_verdict.h"

#include <fmt/format.h>

#include <algorithm>
#include <stdexcept>

#include "lib/core/errors.h"
#include "lib/core/text.h"
#include "lib/run/drift_probe.h"
#include "lib/run/judge.h"
#include "lib/verify/check_table.h"
#include "lib/verify/checks/drift_check.h"

namespace optbench::run {
namespace {

using verify::CheckResult;
using verify::DriftRun;

// How often a run that did not settle is followed by a longer probe.
constexpr int kMostLongerProbes = 3;
// Over fewer steps, a few small gradients' first updates would be most of the error.
constexpr int64_t kFewestHeavyTailedSteps = 100;

CheckResult unjudged_drift(const Case& test, std::string reason) {
  CheckResult check = verify::judge("drift", 0, test.config.checks.max_drift, 0);
  check.reason = std::move(reason);
  return check;
}

// Lowers what a run on a trace can call safe, for what the trace does not hold. Gives the reason.
std::string limit_to_trace(const CaseConfig& config, DriftRun& run) {
  const subject::Replay& replay = *config.replay;
  if (replay.is_sampled() && has_tensor_scaled_moment(config)) {
    run.safe_up_to.reset();
    return "one scale for a whole tensor cannot be judged on a sample, which has a narrower range; "
           "give --state-block, or record with max_elements=None";
  }
  if (config.uses(Algorithm::muon) && replay.has_cut_matrix()) {
    run.safe_up_to.reset();
    return "Muon cannot be judged on a part of a matrix; record with max_elements=None, on one "
           "rank";
  }
  // Only lossy state carries an error from one step into the next.
  if (!run.drift.has_lossy_state || run.steps <= replay.unbroken_steps()) return "";
  if (replay.steps() < kFewestStepsToResample) {
    run.safe_up_to.reset();
    return fmt::format("{} cannot stand for {}; record at least {}",
                       counted(replay.steps(), "recorded step"), with_commas(run.steps),
                       kFewestStepsToResample);
  }
  run.safe_up_to = config.checks.max_drift / kResamplingMargin;
  return fmt::format(
      "an update error of {:.2g} is too near the limit to be trusted on {} with gaps or repeats; "
      "record {} in a row",
      run.check.value, counted(replay.steps(), "recorded step"), with_commas(run.steps));
}

// `findings` are those of a run of `test` that had the drift check.
DriftRun drift_run_of(const Case& test, const verify::Findings& findings) {
  DriftRun run{test.values.at("grads"), test.steps, test.model->elements()};
  run.drift = findings.drift.value();
  run.check = *findings.find("drift");
  const subject::Replay* replay = test.config.replay.get();
  if (replay != nullptr && test.steps > replay->steps()) run.resampled_from = replay->steps();
  if (run.drift.next_steps > 0) return run;
  run.safe_up_to = test.config.checks.max_drift;
  const std::string caveat = replay == nullptr ? "" : limit_to_trace(test.config, run);
  if (run.check.status == Status::pass && run.check.value > run.safe_up_to.value_or(-1)) {
    run.check.status = Status::skip;
    run.check.reason = caveat;
  }
  return run;
}

class DriftJudge {
 public:
  DriftJudge(RunOptions options, const ProgressListener& progress, CaseResult& result)
      : test_(*result.test),
        options_(std::move(options)),
        progress_(progress),
        findings_(result.findings),
        runs_(result.findings.drift_runs) {
    // A probe is about the formats, so it never runs on a stand-in for the case's device.
    options_.make_backend = &make_backend;
  }

  CheckResult verdict() {
    const CaseConfig& config = test_.config;
    if (findings_.drift) {
      runs_.push_back(drift_run_of(test_, findings_));
    } else {
      int64_t horizon = 0;
      for (const Storage& storage : config.storages()) {
        if (!storage.lossless_state())
          horizon = std::max(horizon, verify::drift_horizon(config.settings_of(storage.algorithm)));
      }
      if (config.steps > 0 && config.steps < horizon)
        return unjudged_drift(test_, verify::short_run_reason(test_.steps, test_.steps, horizon));
      probe(test_.values.at("grads"), std::max(test_.steps, horizon));
    }
    std::vector<size_t> answers{settle()};
    const auto all_hold = [&] { return runs_[answers.back()].check.status == Status::pass; };
    if (all_hold() && runs_.back().drift.is_lossy && !test_.chose_grads) {
      probe(suite::kHeavyTailedGrads, std::max(runs_.back().steps, kFewestHeavyTailedSteps));
      answers.push_back(settle());
    }
    if (all_hold() && probe_beyond_schedule()) answers.push_back(settle());
    // The last answer is the only one that can be other than a pass.
    size_t worst = answers.back();
    for (const size_t answer : answers) {
      if (all_hold() && runs_[answer].check.value > runs_[worst].check.value) worst = answer;
    }
    distrust_8_bit_first_moment(runs_[worst]);
    return decide(runs_[worst]);
  }

 private:
  // Under --steps auto, a run is as long as the horizon and not as the job, so it has too little of
  // a long decay, or all of a short one. Gives whether it has added a probe for that.
  bool probe_beyond_schedule() {
    const CaseConfig& config = test_.config;
    const Schedule& schedule = config.schedule.schedule;
    if (config.steps > 0 || schedule.style == LrStyle::constant || schedule.is_cyclic())
      return false;
    const std::string grads = test_.values.at("grads");
    // A decay that ends with the run takes the lr to zero just when the moments' error has grown.
    keeps_lr_constant_ = schedule.decay_steps == 0 && runs_.back().drift.has_lossy_state;
    if (keeps_lr_constant_) {
      probe(grads, runs_.back().steps);
      return true;
    }
    // Lossy weights lose the small updates of a decay's end.
    if (!has_lossy_weights(config) || schedule.decay_steps <= runs_.front().steps) return false;
    probe(grads, schedule.decay_steps);
    return true;
  }

  void distrust_8_bit_first_moment(DriftRun& run) const {
    const auto is_doubtful = [](const Storage& storage) {
      return storage.rule().steps_by_lr &&
             traits(storage.format(storage.first_moment()).dtype).bits == 8;
    };
    const double safe = test_.config.checks.max_drift / kResamplingMargin;
    if (test_.chose_grads || std::ranges::none_of(test_.config.storages(), is_doubtful) ||
        run.check.status != Status::pass || run.check.value <= safe)
      return;
    run.safe_up_to = safe;
    run.check.status = Status::skip;
    run.check.reason = fmt::format(
        "an update error of {:.2g} is too near the limit for an 8-bit first moment: FP8's error "
        "has been twice as large on real gradients; replay your own with --grads TRACE",
        run.check.value);
  }

  // Follows the latest run with longer probes until one settles. Gives the run that has
  // the answer for these gradients.
  size_t settle() {
    const size_t first = runs_.size() - 1;
    for (int count = 0; count < kMostLongerProbes && needs_more_steps(runs_.back()); ++count)
      probe(std::string(runs_.back().grads), runs_.back().drift.next_steps);
    const bool only_first_fails =
        runs_[first].check.status == Status::fail && runs_.back().check.status != Status::fail;
    return only_first_fails ? first : runs_.size() - 1;
  }

  bool needs_more_steps(const DriftRun& run) const {
    // --steps can ask for a run that is too short to be judged, and it is then not made longer.
    const bool is_cut_short = run.drift.is_short && !run.is_probe && test_.config.steps > 0;
    if (run.drift.next_steps == 0 || is_cut_short) return false;
    // A failure stands, but a trace's formats are ranked by their errors at the horizon.
    return run.check.status != Status::fail || (test_.config.replay && !run.is_probe);
  }

  void probe(const std::string& grads, int64_t steps) {
    const Case small = probe_of(test_, grads, steps, *options_.probes, keeps_lr_constant_);
    runs_.push_back(options_.probes->runs.get(small.id, [&] {
      return run_probe(small, options_,
                       [&](int64_t /*step*/, double /*done*/) { progress_(test_.steps, 1); });
    }));
    runs_.back().is_probe = true;
    runs_.back().has_constant_lr = keeps_lr_constant_;
  }

  static CheckResult decide(DriftRun& run) {
    run.decided = true;
    CheckResult check = run.check;
    if (check.status != Status::pass && (run.is_probe || run.resampled_from > 0))
      check.reason = fmt::format("in {}: {}", describe_drift_run(run), check.reason);
    if (check.failure && run.is_probe) check.failure->tensor.insert(0, "the probe's ");
    return check;
  }

  const Case& test_;
  RunOptions options_;
  const ProgressListener& progress_;
  const verify::Findings& findings_;
  std::vector<DriftRun>& runs_;
  bool keeps_lr_constant_ = false;  // in the probes from now on
};

// A probe that cannot be run leaves drift unjudged, unless the case's own run has failed it.
CheckResult without_probe(CaseResult& result, const std::exception& error) {
  std::vector<DriftRun>& runs = result.findings.drift_runs;
  if (!runs.empty() && runs.front().check.status == Status::fail) {
    runs.front().decided = true;
    return runs.front().check;
  }
  return unjudged_drift(*result.test, "its probe could not be run: " + cause_of(error));
}

CheckResult judge_drift(const RunOptions& options, const ProgressListener& progress,
                        CaseResult& result) {
  try {
    return DriftJudge(options, progress, result).verdict();
  } catch (const InputError& error) {
    return without_probe(result, error);
  } catch (const subject::Unsupported& error) {
    return without_probe(result, error);
  } catch (const std::exception& error) {
    // A subject that crashes in a probe is the case's error, but must not hide an earlier failure.
    if (std::ranges::count(result.findings.checks, Status::fail, &CheckResult::status) == 0) throw;
    return without_probe(result, error);
  }
}

}  // namespace

DriftRun run_probe(const Case& probe, const RunOptions& options, const ProgressListener& progress) {
  CaseResult result;
  result.test = &probe;
  result.resolved = probe.values;
  judge(*make_rig(probe, options, nullptr), progress, result);
  if (!result.findings.drift) throw std::runtime_error("the drift probe ended early");
  return drift_run_of(probe, result.findings);
}

void settle_drift(const RunOptions& options, const ProgressListener& progress, CaseResult& result) {
  const Case& test = *result.test;
  verify::Findings& findings = result.findings;
  if (findings.drift ? !findings.drift->is_lossy
                     : !test.config.low_memory || !test.config.runs("drift"))
    return;
  CheckResult verdict = judge_drift(options, progress, result);
  std::erase_if(findings.checks, [](const CheckResult& check) { return check.name == "drift"; });
  const auto later = std::ranges::find_if(findings.checks, [](const CheckResult& check) {
    return verify::position_of(check.name) > verify::position_of("drift");
  });
  findings.checks.insert(later, std::move(verdict));
  if (test.config.steps > 0 || findings.drift_runs.empty() || !findings.drift_runs.back().is_probe)
    return;
  // A command that named the steps would not lengthen a probe, and might lose the verdict.
  suite::AxisValues values = result.resolved;
  for (const char* name : {"steps", "threads", "isa"}) values[name] = test.values.at(name);
  result.repro = suite::command_for(test, values);
}

std::string describe_drift_run(const verify::DriftRun& run) {
  std::string gradients = fmt::format("{} gradients", printable(run.grads));
  if (run.grads == suite::kHeavyTailedGrads) gradients = "heavy-tailed gradients (wide)";
  if (run.grads.find('/') != std::string::npos || run.resampled_from > 0)
    gradients = fmt::format("the gradients of {}", printable(run.grads));
  if (run.resampled_from > 0)
    gradients += fmt::format(", resampled from {}", counted(run.resampled_from, "recorded step"));
  if (run.has_constant_lr) gradients += ", at a constant lr";
  return fmt::format("{}, for {} on {}",
                     run.is_probe ? "a probe of " + counted(run.elements, "element")
                                  : std::string("the case's own run"),
                     counted(run.steps, "step"), gradients);
}

const verify::DriftRun* deciding_drift_run(const verify::Findings& findings) {
  const auto found = std::ranges::find_if(findings.drift_runs, &DriftRun::decided);
  return found == findings.drift_runs.end() ? nullptr : &*found;
}

const verify::Drift* telling_drift(const verify::Findings& findings) {
  if (const DriftRun* run = deciding_drift_run(findings)) return &run->drift;
  return findings.drift ? &*findings.drift : nullptr;
}

}  // namespace optbench::run
