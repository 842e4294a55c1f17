#include "lib/verify/checks/trace/job_checks.h"

#include <fmt/format.h>

#include <cmath>

#include "lib/core/text.h"
#include "lib/verify/checks/trace/restored_state.h"
#include "lib/verify/skip_limit.h"

namespace optbench::verify {
namespace {

using subject::Launch;
using subject::LoggedStep;

// Below fp16's least normal value, the gradient of the loss itself has begun to underflow.
constexpr double kCollapsedScale = 0x1p-14;
// Once the loss scale has settled, 16 skips in a row mean a gradient that grew 65,536-fold.
constexpr int64_t kSkipsOnceSettled = 16;
constexpr size_t kMostNotesOnLr = 8;
constexpr const char* kImpossibleSetting = "the step is given what no job can mean";

void blame_skips(const std::string& cause, int64_t step, JobFaults& faults) {
  faults.add({"movement",
              Allowable::skips,
              "the job stopped training",
              cause,
              {step, 0, "", 0, "skipped", 0, 1}});
}

// A launch that has not ended may yet recover from its skips, but not undo a collapsed scale.
void judge_skips(const std::vector<LoggedStep>& steps, bool has_ended, JobFaults& faults) {
  const auto is_applied = [](const LoggedStep& step) { return !step.skipped; };
  const auto collapsed = std::find_if(steps.begin(), steps.end(), [](const LoggedStep& step) {
    return step.loss_scale < kCollapsedScale;
  });
  const int64_t at_end = std::find_if(steps.rbegin(), steps.rend(), is_applied) - steps.rbegin();
  const int64_t skips = std::ssize(steps) - std::count_if(steps.begin(), steps.end(), is_applied);
  const int64_t most = at_end == std::ssize(steps) ? kSkipsToFindScale : kSkipsOnceSettled;
  if (has_ended && (at_end >= most || (at_end >= 2 && steps.back().loss_scale < 1))) {
    const LoggedStep& first = *(steps.end() - at_end);
    const double scale = steps.back().loss_scale;
    blame_skips(
        fmt::format("every step from {} to {} is skipped{}", first.step, steps.back().step,
                    scale < first.loss_scale
                        ? fmt::format(", and the loss scale has collapsed from {:g} to {:g}: the "
                                      "gradient is not finite at any scale",
                                      first.loss_scale, scale)
                        : ""),
        first.step, faults);
  } else if (collapsed != steps.end()) {
    blame_skips(fmt::format("the loss scale has collapsed to {:g} at step {}",
                            collapsed->loss_scale, collapsed->step),
                collapsed->step, faults);
  } else if (has_ended && are_too_many_skips(skips, std::ssize(steps))) {
    blame_skips(
        fmt::format("{} of {} are skipped", with_commas(skips), counted(std::ssize(steps), "step")),
        steps.back().step, faults);
  }
}

double lr_of(const LoggedStep& step, size_t group) {
  return group < step.lr.size() ? step.lr[group] : std::nan("");
}

// Neither is a fault in itself: a schedule may end at zero, or have steps and warm restarts.
void note_lr(const std::vector<LoggedStep>& steps, size_t group, std::vector<std::string>& notes) {
  const auto moves = [&](const LoggedStep& step) { return lr_of(step, group) != 0; };
  const int64_t zeros = std::find_if(steps.rbegin(), steps.rend(), moves) - steps.rbegin();
  if (zeros >= 2)
    notes.push_back(fmt::format("the lr of group {} is 0 from step {} on, so it is not trained",
                                group, (steps.end() - zeros)->step));
  for (size_t index = 2; index + static_cast<size_t>(zeros) < steps.size(); ++index) {
    const double before = lr_of(steps[index - 1], group);
    const double now = lr_of(steps[index], group);
    const bool rises_again = index + 1 < steps.size() && lr_of(steps[index + 1], group) > now;
    const double last_change = std::fabs(lr_of(steps[index - 2], group) - before);
    if (rises_again && now < before / 2 && before - now > 2 * last_change) {
      notes.push_back(
          fmt::format("the lr of group {} falls from {:g} to {:g} at step {} and rises again, as "
                      "when a schedule starts over",
                      group, before, now, steps[index].step));
      return;
    }
  }
}

void judge_lr(const std::vector<LoggedStep>& steps, JobFaults& faults) {
  for (const LoggedStep& step : steps) {
    for (size_t group = 0; group < step.lr.size() && !step.skipped; ++group) {
      const double lr = step.lr[group];
      if (std::isfinite(lr) && lr >= subject::kLrRoundedFromZero) continue;
      return faults.add({"settings",
                         std::nullopt,
                         kImpossibleSetting,
                         fmt::format("the lr of group {} is {:g} at step {}{}", group, lr,
                                     step.step, lr < 0 ? ", so the update goes uphill" : ""),
                         {step.step, 0, "", 0, "lr", 0, lr}});
    }
  }
}

void judge_successor(const Launch& launch, JobFaults& faults, Findings& findings) {
  const subject::Successor& successor = launch.successor.value();
  const int64_t last = launch.steps.empty() ? launch.first_step : launch.steps.back().step;
  findings.add({fmt::format("the steps after {}", last),
                fmt::format("another {} made them, which is not recorded", successor.name)});
  if (!successor.is_alike || successor.count != 1) return;
  faults.add({"resume",
              Allowable::fresh_state,
              kLostState,
              fmt::format("after step {}, a new {} with fresh moments takes over the same tensors",
                          last, successor.name),
              {last, 0, "", 0, "the moments kept", 1, 0}});
}

}  // namespace

void judge_log(const subject::Trace& trace, JobFaults& faults, Findings& findings) {
  std::vector<std::string> notes;
  for (const Launch* launch : trace.history().launches()) {
    if (!launch->errors.empty())
      findings.no_verdict = "the recorder failed: " + launch->errors.front();
    if (launch->successor && !trace.is_growing) judge_successor(*launch, faults, findings);
    if (launch->steps.empty()) continue;
    judge_skips(launch->steps, !trace.is_growing, faults);
    judge_lr(launch->steps, faults);
    for (size_t group = 0; group < launch->steps.back().lr.size(); ++group)
      note_lr(launch->steps, group, notes);
  }
  notes.resize(std::min(notes.size(), kMostNotesOnLr));
  findings.notes.insert(findings.notes.end(), notes.begin(), notes.end());
  for (const auto& [step, what] : trace.impossible)
    faults.add({"settings",
                std::nullopt,
                kImpossibleSetting,
                fmt::format("at step {}, {}", step, what.first),
                {step, what.second, "", 0, "impossible settings", 0, 1}});
}

}  // namespace optbench::verify
