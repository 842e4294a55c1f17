#include "lib/verify/gradient/gradient_scale.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "lib/core/text.h"
#include "lib/verify/checks/norm_verdict.h"

namespace optbench::verify {
namespace {

// Below this, a loss scale cannot be told from the weights that a job gives its losses.
constexpr double kLeastTellingScale = 256;
// A norm that is clipped in bf16 is this near to its limit: eight roundings of 2^-8.
constexpr double kSameNorm = 0x1p-5;
// An optimizer that holds only part of a clipped gradient is below the limit too, by a share that
// varies. A shortfall that varies by less than kSameNorm of itself over so many steps is a wrong
// limit.
constexpr size_t kStepsThatShowALimit = 3;
constexpr const char* kSummed = "summed over ranks, not averaged";

// With the loss scale divided out, so that 1 / ranks is a mean.
Multiples unscaled(const StepScale& step) {
  const Multiples exact = step.multiples.times(step.loss_scale);
  return {exact.least * (1 - kRelativeTolerance), exact.most * (1 + kRelativeTolerance)};
}

std::string sum_in_words(const StepScale& step) {
  return fmt::format("{} backward pass{}{}", step.passes, step.passes == 1 ? "" : "es",
                     step.ranks > 1 ? fmt::format(" on each of {} ranks", step.ranks) : "");
}

// The usual multiples, in words; empty if `multiples` has none of them. With tensor or expert
// parallelism, the mean is over only some of the ranks whose passes are summed.
std::optional<std::string> usual_meaning(const StepScale& step, const Multiples& multiples) {
  for (int64_t ranks = step.ranks; ranks >= 1; --ranks) {
    if (step.ranks % ranks != 0) continue;
    const std::string over =
        ranks > 1 ? fmt::format("averaged over {} ranks", ranks) : (step.ranks > 1 ? kSummed : "");
    const Multiples rest = multiples.times(static_cast<double>(ranks));
    const auto also = [&](const std::string& what) {
      return over.empty() ? what : fmt::format("{} and {}", over, what);
    };
    if (rest.contains(1)) return over;
    if (rest.contains(1 / static_cast<double>(step.passes))) return also("averaged over passes");
    if (!step.loss_factors.empty() && rest.contains(step.loss_scale / step.loss_factors.back()))
      return also(fmt::format("rid of the loss's factor of {:g}", step.loss_factors.back()));
  }
  return std::nullopt;
}

void blame_scale(const StepScale& step, double expected, const std::string& cause,
                 JobFaults& faults) {
  faults.add({"gradient",
              std::nullopt,
              "the gradient is a wrong multiple of the backward passes",
              cause,
              {step.step, 0, "", 0, "the multiple", expected, unscaled(step).middle()}});
}

std::string early_scale_cause(double next, double own) {
  return fmt::format("it is divided by the next step's loss scale, {:g}, and not by its own, {:g}",
                     next, own);
}

// The words for a multiple that is `ratios` times the right one because of the loss scale.
std::optional<std::string> loss_scale_cause(const StepScale& step,
                                            const std::function<bool(double)>& is_off_by) {
  if (step.loss_scale == 1) return std::nullopt;
  if (is_off_by(step.loss_scale))
    return fmt::format("the loss scale of {:g} is never divided out", step.loss_scale);
  if (is_off_by(1 / step.loss_scale)) return "the loss scale is divided out twice";
  return std::nullopt;
}

// grad_norm judges the clipping, so the promise holds with the clipping's factor or without it.
void judge_promise(const StepScale& step, double promised, JobFaults& faults) {
  const double norm = step.reported_norm.value_or(0);
  const double clip = clip_factor(step.max_norm, norm);
  const auto is_off_by = [&](double ratio) {
    const Multiples multiples = unscaled(step).times(1 / (ratio * promised));
    const bool may_be_clipped = step.max_norm > 0 && !step.reported_norm && ratio == 1;
    return multiples.contains(1) || multiples.contains(clip) ||
           (may_be_clipped && multiples.least < 1);
  };
  if (is_off_by(1)) return;
  std::string cause = fmt::format("it is {:.4g} times what the trainer should make of {}",
                                  unscaled(step).middle() / (promised * clip), sum_in_words(step));
  if (promised < 1 && is_off_by(1 / promised)) cause = "it is summed over ranks, not averaged";
  if (promised < 1 && is_off_by(promised)) cause = "it is divided by the number of ranks twice";
  if (is_off_by(step.loss_scale / step.next_loss_scale))
    cause = early_scale_cause(step.next_loss_scale, step.loss_scale);
  blame_scale(step, promised * clip, loss_scale_cause(step, is_off_by).value_or(cause), faults);
}

void look_for_unscaled_loss(const StepScale& step, JobFaults& faults) {
  const auto lacks_scale = [&](double factor) {
    return factor > 0 && factor * factor < step.loss_scale;
  };
  // A trainer multiplies the loss by its own scale last, so even a small one must show.
  const bool must_show =
      step.promised ? step.loss_scale > 1 : step.loss_scale >= kLeastTellingScale;
  if (must_show && std::ranges::any_of(step.loss_factors, lacks_scale))
    blame_scale(
        step, step.loss_scale,
        fmt::format("a loss is not multiplied by the loss scale of {:g}, which is still "
                    "divided out{}",
                    step.loss_scale, step.promised ? "" : ", as when scaler.scale is missing"),
        faults);
}

// A job that keeps its own loss scale divides by it. Here the division changes a step too soon.
void look_for_early_scale(const StepScale& before, const StepScale& now, const StepScale& after,
                          JobFaults& faults) {
  if (after.step != before.step + 2 || before.loss_factors.empty() || now.loss_factors.empty() ||
      after.loss_factors.empty() || before.loss_factors.back() != now.loss_factors.back())
    return;
  const double growth = after.loss_factors.back() / now.loss_factors.back();
  const auto agree = [](const Multiples& a, const Multiples& b) { return !a.within(b).is_empty(); };
  if ((growth >= 2 || growth <= 0.5) && !agree(before.multiples, now.multiples) &&
      agree(now.multiples, after.multiples) &&
      agree(before.multiples, after.multiples.times(growth)))
    blame_scale(now, unscaled(before).middle(),
                early_scale_cause(after.loss_factors.back(), now.loss_factors.back()), faults);
}

bool clipping_may_explain(const StepScale& step, const UsedNorms& norms) {
  const auto used = norms.find(step.step);
  return step.max_norm > 0 && (used == norms.end() || !used->second.is_below_limit);
}

// The norm that these steps' gradients all have, if there are several: a clipping gave them that.
std::optional<double> common_norm(const std::vector<const StepScale*>& steps,
                                  const UsedNorms& norms) {
  std::vector<double> found;
  for (const StepScale* step : steps) {
    if (!norms.contains(step->step)) return std::nullopt;
    found.push_back(norms.at(step->step).value);
  }
  const auto [least, most] = std::minmax_element(found.begin(), found.end());
  const bool is_one_factor = std::ranges::all_of(steps, [&](const StepScale* step) {
    return !unscaled(*step).within(unscaled(*steps.front())).is_empty();
  });
  if (is_one_factor || *most - *least > kSameNorm * *most) return std::nullopt;
  if (const double asked = steps.front()->max_norm;
      asked > 0 &&
      (steps.size() < kStepsThatShowALimit || *most - *least > kSameNorm * (asked - *most)))
    return std::nullopt;
  return *most;
}

void describe_unexplained(const std::vector<const StepScale*>& steps, const UsedNorms& norms,
                          JobFaults& faults, Findings& findings) {
  const StepScale& first = *steps.front();
  const std::optional<double> limit = common_norm(steps, norms);
  if (!limit) {
    const std::string what = fmt::format("at step {} it is {:.4g} times the sum of {}", first.step,
                                         unscaled(first).middle(), sum_in_words(first));
    return findings.add({"the gradient's scale", what + ", which nothing that was seen explains"});
  }
  // A limit that is met by a gradient that still has its scale leaves next to nothing of it.
  if (first.loss_scale >= kLeastTellingScale && *limit * first.loss_scale <= kLeastTellingScale &&
      std::ranges::all_of(steps, [&](const StepScale* step) {
        return unscaled(*step).most * std::sqrt(step->loss_scale) < 1;
      }))
    return faults.add({"gradient",
                       Allowable::clipping,
                       "the gradient is a wrong multiple of the backward passes",
                       fmt::format("it is clipped while still scaled: to a norm of {:.3g}, which "
                                   "is {:.3g} once it is unscaled",
                                   *limit * first.loss_scale, *limit),
                       {first.step, 0, "", 0, "the multiple", 1, unscaled(first).middle()}});
  if (first.max_norm > 0)
    return faults.add(
        {"gradient",
         Allowable::clipping,
         "the gradient is clipped too far",
         fmt::format("it is clipped to a norm of {:.4g}, and the trainer asks for {:g}", *limit,
                     first.max_norm),
         {first.step, 0, "", 0, "the clipped norm", first.max_norm, *limit}});
  findings.notes.push_back(
      fmt::format("the job's own code clips the whole gradient to a norm of {:.3g}, at {}", *limit,
                  counted(std::ssize(steps), "recorded step")));
}

}  // namespace

void judge_scales(const std::vector<StepScale>& steps, const UsedNorms& norms, JobFaults& faults,
                  Findings& findings) {
  std::vector<const StepScale*> unexplained;
  std::string note;
  for (size_t index = 0; index < steps.size(); ++index) {
    const StepScale& step = steps[index];
    if (index >= 2 && !step.promised)
      look_for_early_scale(steps[index - 2], steps[index - 1], step, faults);
    look_for_unscaled_loss(step, faults);
    if (step.promised) judge_promise(step, *step.promised, faults);
    const Multiples multiples =
        step.promised ? Multiples{*step.promised, *step.promised} : unscaled(step);
    const std::optional<std::string> meaning = usual_meaning(step, unscaled(step));
    const auto is_off_by = [&](double ratio) {
      return usual_meaning(step, unscaled(step).times(1 / ratio)).has_value();
    };
    if (const std::optional<std::string> cause = loss_scale_cause(step, is_off_by);
        cause && !step.promised && !unscaled(step).contains(1) && !meaning) {
      blame_scale(step, 1, *cause, faults);
    } else if (!meaning && !step.promised && !clipping_may_explain(step, norms)) {
      unexplained.push_back(&step);
    } else if (note.empty() && (meaning || step.promised)) {
      note = fmt::format("{:.3g} times the sum of {}{}{}", multiples.middle(), sum_in_words(step),
                         meaning.value_or("").empty() ? "" : ": ", meaning.value_or(""));
      if (meaning.value_or("").starts_with(kSummed) && !step.promised)
        findings.notes.push_back(fmt::format("the gradient is {}", kSummed));
    }
  }
  if (!note.empty()) findings.checked.push_back(fmt::format("the gradient's scale ({})", note));
  if (!unexplained.empty()) describe_unexplained(unexplained, norms, faults, findings);
}

}  // namespace optbench::verify
