// Two runs are equivalent if all of these hold:
// - their first shared step begins with the same weights and moments, bit for bit;
// - they have the same settings, max_norm and formats at each recorded step, and the same lr and
//   skips at each logged one;
// - neither fails the step check, and no other check fails in only one of them;
// - at each recorded step, their gradients, weights and moments are within the limits below.
// A gradient beyond its limit leaves no verdict if the weights' distance alone could explain it.
#include "lib/verify/diff/equivalence.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "lib/core/text.h"
#include "lib/verify/bounds/step_bound.h"
#include "lib/verify/diff/step_distance.h"
#include "lib/verify/job_faults.h"

namespace optbench::verify {
namespace {

using Verdict = Equivalence::Verdict;

// The rounding of a backward pass depends on the model, so no bound can be derived. These limits
// were fixed on small models, and benchmarks/diff_trials.py measures their errors on other seeds.
// With equal weights, two gradients may be this share of their norm apart.
double rounding_limit(DType coarsest) {
  if (coarsest == DType::fp32) return 0x1p-11;
  return coarsest == DType::fp16 ? 0x1p-7 : 0x1p-5;
}
// A later step inherits the earlier ones' differences through the weights. Its limit grows by the
// lesser of two terms, so that neither a jump in the gradient nor one in the weights excuses
// itself.
constexpr double kGrowthByWeights = 32;   // times the weights' relative distance
constexpr double kGrowthByGradients = 4;  // times the largest earlier distance of the gradients
// Beyond this, a tensor's allowance could hide that it is halved, so nothing is called equivalent.
constexpr double kWidestLimit = 0.125;
// One tensor's gradient scatters more than the whole, and a second moment holds squares.
constexpr double kTensorAllowance = 3;
constexpr double kMomentAllowance = 2;
// A gradient that is a sum of terms that cancel is noisy on the scale of those terms. So a
// gradient's size is taken as at least a share of its largest so far; and a tensor's, as that plus
// a share of the average element of all tensors. A very short tensor's norm does not average its
// noise out, so it counts as longer.
constexpr double kShareOfPeak = 0.25;
constexpr double kShareOfAverage = 0.125;
constexpr double kLeastLength = 256;
// A tensor is plainly scaled if its own factor is this far off, and leaves this share of its
// distance.
constexpr double kFarFactor = 0.4;
constexpr double kShareOfScatter = 0.5;
// Noise in this many elements lies that near to a given direction about once in 100,000 times.
constexpr double kLeastToBeScaled = 16;
constexpr size_t kMostTensorsDescribed = 3;

constexpr std::array kSides{"the first", "the second"};

std::string percent_text(double share) { return fmt::format("{:.2g}%", 100 * share); }

// Judges the shared steps in order.
class DistanceJudge {
 public:
  explicit DistanceJudge(Equivalence& result) : result_(result) {}

  // Returns false if this step settles the verdict.
  bool admits(const StepDistance& now) {
    if (!now.other_setting.empty())
      return reject(fmt::format("at step {}, {}", now.step, now.other_setting));
    if (std::exchange(is_first_, false) && starts_apart(now))
      return reject(fmt::format("the runs begin step {} with other weights or moments", now.step));
    note_peaks(now);
    const double rounding = rounding_limit(coarser_of(now.coarsest[0], now.coarsest[1]));
    const double explained = rounding + kGrowthByWeights * now.weights.relative();
    const double limit =
        std::min({explained, rounding + kGrowthByGradients * largest_, kWidestLimit});
    const double distance = now.gradient.apart == 0 ? 0 : now.gradient.distance_at(1) / size(now);
    if (!now.gradients.empty()) result_.steps.push_back({now.step, distance, limit});
    if (!fits(now, 1, limit)) return judge_misfit(now, limit, explained);
    if (!state_fits(now, limit)) return false;
    largest_ = std::max(largest_, distance);
    for (const auto& [name, sums] : now.gradients) {
      bool& is_seen = is_above_noise_[name];
      is_seen = is_seen || sums.apart == 0 || sums.larger_norm() > tolerance(now, name, limit);
    }
    return true;
  }

  // Tensors whose gradient, at every step, could have been anything of its size.
  std::vector<std::string> lost_in_noise() const {
    std::vector<std::string> names;
    for (const auto& [name, is_seen] : is_above_noise_) {
      if (!is_seen) names.push_back(name);
    }
    return names;
  }

 private:
  bool reject(std::string finding, Verdict verdict = Verdict::different) {
    result_.verdict = verdict;
    result_.finding = std::move(finding);
    return false;
  }

  static bool starts_apart(const StepDistance& now) {
    return now.weights.apart != 0 ||
           std::ranges::any_of(now.moments.items, [](const PairSums& s) { return s.apart != 0; });
  }

  void note_peaks(const StepDistance& now) {
    peak_ = std::max(peak_, std::sqrt(now.gradient.first));
    for (const auto& [name, sums] : now.gradients)
      peaks_[name] = std::max(peaks_[name], std::sqrt(sums.first));
  }

  double size(const StepDistance& now) const {
    return std::max(std::sqrt(now.gradient.first), kShareOfPeak * peak_);
  }

  // How far one tensor's gradients may be apart.
  double tolerance(const StepDistance& now, const std::string& name, double limit) const {
    const PairSums& sums = now.gradients.at(name);
    const double average = size(now) * std::sqrt(std::max(sums.count, kLeastLength) /
                                                 std::max(now.gradient.count, kLeastLength));
    return kTensorAllowance * limit *
           (std::max(std::sqrt(sums.first), kShareOfPeak * peaks_.at(name)) +
            kShareOfAverage * average);
  }

  // However wide the tolerance has grown: noise scatters a gradient, and does not scale it.
  static bool is_plainly_scaled(const PairSums& sums, double factor) {
    return sums.count >= kLeastToBeScaled && std::fabs(sums.factor() / factor - 1) >= kFarFactor &&
           sums.distance_at(sums.factor()) < kShareOfScatter * sums.distance_at(factor);
  }

  // The tensors whose gradient in the second run is not `factor` times that in the first.
  std::vector<std::string> misfits(const StepDistance& now, double factor, double limit) const {
    std::multimap<double, std::string, std::greater<>> by_excess;
    for (const auto& [name, sums] : now.gradients) {
      const double allowed = std::fabs(factor) * tolerance(now, name, limit);
      const double excess = sums.distance_at(factor) / allowed;
      if (!(sums.distance_at(factor) <= allowed) || is_plainly_scaled(sums, factor))
        by_excess.emplace(std::isnan(excess) ? HUGE_VAL : excess, name);
    }
    std::vector<std::string> names;
    for (const auto& entry : by_excess) names.push_back(entry.second);
    return names;
  }

  bool sample_fits(const StepDistance& now, double factor, double limit) const {
    return now.gradient.distance_at(factor) <= std::fabs(factor) * limit * size(now) &&
           misfits(now, factor, limit).empty();
  }

  bool fits(const StepDistance& now, double factor, double limit) const {
    const double off =
        std::fabs(now.norm_ratio.value_or(std::fabs(factor)) / std::fabs(factor) - 1);
    return sample_fits(now, factor, limit) &&
           (off == 0 || off * std::sqrt(now.gradient.first) <= limit * size(now));
  }

  // `explained` is the most that the weights' distance could account for.
  bool judge_misfit(const StepDistance& now, double limit, double explained) {
    const double factor = now.gradient.factor();
    const bool is_multiple = sample_fits(now, factor, limit) && !sample_fits(now, 1, limit);
    // Drift can make a gradient a multiple of the other's too, but not suddenly a far one.
    const bool is_far =
        !(std::fabs(factor - 1) <= 2 * std::max(limit, kGrowthByGradients * largest_));
    const std::vector<std::string> names = misfits(now, 1, limit);
    // Nor does drift leave the whole within its limit, and scale one tensor.
    const bool has_scaled_tensor = now.gradient.distance_at(1) <= limit * size(now) &&
                                   std::ranges::any_of(names, [&](const std::string& name) {
                                     return is_plain_multiple(now.gradients.at(name), limit);
                                   });
    if (fits(now, 1, explained) && !(is_multiple && is_far) && !has_scaled_tensor) {
      if (names.empty()) return leave_undecided(now, "gradients", now.gradient.relative(), limit);
      return leave_undecided(now, "gradients of " + names.front(),
                             now.gradients.at(names.front()).relative(), kTensorAllowance * limit);
    }
    if (is_multiple) {
      result_.factor = factor;
      return reject(fmt::format("at step {}, the second's gradient is {} times the first's",
                                now.step, factor_text(factor, limit)));
    }
    if (sample_fits(now, 1, limit))
      return reject(fmt::format(
          "at step {}, the second's gradient norm is {} times the first's, although the sampled "
          "elements agree",
          now.step, factor_text(now.norm_ratio.value_or(1), limit)));
    return reject(fmt::format("at step {}, {}", now.step, describe_tensors(now, limit)));
  }

  static bool is_plain_multiple(const PairSums& sums, double limit) {
    return sums.count > 1 && sums.distance_at(sums.factor()) <= limit * std::sqrt(sums.second);
  }

  // With no more digits than rounding leaves meaningful, and enough to tell it from 1.
  static std::string factor_text(double factor, double limit) {
    return fmt::format("{:.{}g}", factor,
                       limit < 0.005 ? 5 : (std::fabs(factor - 1) < 0.5 ? 3 : 2));
  }

  std::string describe_tensors(const StepDistance& now, double limit) {
    result_.tensors = misfits(now, 1, limit);
    // The whole may be beyond its limit while each tensor is within its wider one.
    if (result_.tensors.empty()) result_.tensors = misfits(now, 1, limit / (2 * kTensorAllowance));
    std::vector<std::string> parts;
    for (const std::string& name : result_.tensors) {
      if (parts.size() == kMostTensorsDescribed) break;
      const PairSums& sums = now.gradients.at(name);
      const bool is_multiple = is_plain_multiple(sums, limit);
      parts.push_back(is_multiple ? fmt::format("{} is {} times the first's", name,
                                                factor_text(sums.factor(), limit))
                                  : fmt::format("{} by {:.2g} of its norm", name, sums.relative()));
    }
    return fmt::format("the gradients of {} of {} differ by more than rounding: {}{}",
                       result_.tensors.size(), counted(std::ssize(now.gradients), "tensor"),
                       fmt::join(parts, "; "),
                       parts.size() < result_.tensors.size() ? "; ..." : "");
  }

  // The weights and moments are all that shows of the steps that were not recorded.
  bool state_fits(const StepDistance& now, double limit) {
    std::vector<std::pair<std::string, double>> states;
    states.reserve(kMoments.size() + 1);
    for (const Slot slot : kMoments)
      states.emplace_back(fmt::format("values of {}", name_of(slot)), now.moments[slot].relative());
    states.emplace_back("weights", now.weights.relative());
    for (const auto& [what, distance] : states) {
      if (!(distance <= kMomentAllowance * limit))
        return leave_undecided(now, what, distance, kMomentAllowance * limit);
    }
    return true;
  }

  bool leave_undecided(const StepDistance& now, const std::string& what, double distance,
                       double limit) {
    return reject(
        fmt::format("the runs agree before step {}. There the {} are {:.2g} of their norm apart, "
                    "against a limit of {:.2g}; rounding that has grown through the "
                    "weights cannot be told from a fault. Compare fewer steps, or in fp32",
                    now.step, what, distance, limit),
        Verdict::undecided);
  }

  Equivalence& result_;
  bool is_first_ = true;
  double largest_ = 0;  // of the earlier steps' distances
  // The first run's largest gradient norm so far, and each of its tensors'.
  double peak_ = 0;
  std::map<std::string, double> peaks_;
  std::map<std::string, bool> is_above_noise_;
};

std::optional<double> norm_at(const Findings& findings, int64_t step) {
  const auto found =
      std::ranges::find(findings.grad_norms, step, &std::pair<int64_t, double>::first);
  return found == findings.grad_norms.end() ? std::nullopt : std::optional(found->second);
}

// Empty if the logs agree on the steps that both have. The groups may be in another order.
std::string difference_in_logs(const TracePair& traces) {
  std::map<int64_t, const subject::LoggedStep*> logged;
  for (const subject::Launch* launch : traces.first.history().launches()) {
    for (const subject::LoggedStep& step : launch->steps) logged[step.step] = &step;
  }
  const int64_t shift = traces.step_in_first(0);
  for (const subject::Launch* launch : traces.second.history().launches()) {
    for (const subject::LoggedStep& b : launch->steps) {
      if (!logged.contains(b.step + shift)) continue;
      const subject::LoggedStep& a = *logged.at(b.step + shift);
      if (a.skipped != b.skipped)
        return fmt::format("only {} skips step {}", kSides.at(a.skipped ? 0 : 1), b.step);
      if (std::set(a.lr.begin(), a.lr.end()) != std::set(b.lr.begin(), b.lr.end()))
        return fmt::format("at step {}, the lr is {} in the first and {} in the second", b.step,
                           fmt::join(a.lr, ", "), fmt::join(b.lr, ", "));
    }
  }
  return "";
}

// A wrong update is never equivalent to anything. Any other fault is, if both runs have it.
std::string difference_in_checks(const std::array<Findings, 2>& checks,
                                 std::vector<std::string>& warnings) {
  for (size_t side = 0; side < checks.size(); ++side) {
    for (const CheckResult& check : checks.at(side).checks) {
      if (!check.has_failed()) continue;
      const CheckResult* other = checks.at(1 - side).find(check.name);
      if (check.name == "step" || other == nullptr || !other->has_failed())
        return fmt::format("{} fails {}: {}{}{}", kSides.at(side), check.name, check.reason,
                           check.cause.empty() ? "" : ": ", check.cause);
      add_once(fmt::format("both fail {}; optbench check says why", check.name), warnings);
    }
  }
  return "";
}

void judge_steps(const TracePair& traces, const std::array<Findings, 2>& checks, ThreadPool& pool,
                 Equivalence& result) {
  DistanceJudge judge(result);
  for (const int64_t step : traces.shared_steps()) {
    const StepDistance now(
        traces, step, {norm_at(checks[0], traces.step_in_first(step)), norm_at(checks[1], step)},
        pool);
    result.unpaired.insert(now.unpaired.begin(), now.unpaired.end());
    if (now.hides_factor)
      add_once("a trace lacks the norm from before clipping, which could hide a factor",
               result.warnings);
    if (now.coarsest[0] != now.coarsest[1])
      add_once(
          fmt::format("the first rounds to {} and the second to {}; the limit is the coarser's",
                      traits(now.coarsest[0]).name, traits(now.coarsest[1]).name),
          result.warnings);
    if (!judge.admits(now)) return;
  }
  if (const std::vector<std::string> names = judge.lost_in_noise(); !names.empty())
    result.warnings.push_back(fmt::format("the gradient of {} is too small to tell from rounding",
                                          tensors_in_words(names)));
}

}  // namespace

Equivalence judge_equivalence(const TracePair& traces, const std::array<Findings, 2>& checks,
                              ThreadPool& pool) {
  Equivalence result;
  judge_steps(traces, checks, pool, result);
  if (result.verdict == Verdict::different) return result;
  for (const std::string& finding :
       {difference_in_logs(traces), difference_in_checks(checks, result.warnings)}) {
    if (finding.empty()) continue;
    result.verdict = Verdict::different;
    result.finding = finding;
    return result;
  }
  for (size_t side = 0; side < checks.size() && result.verdict == Verdict::equivalent; ++side) {
    if (checks.at(side).no_verdict.empty()) continue;
    result.verdict = Verdict::undecided;
    result.finding = fmt::format("in {}, {}", kSides.at(side), checks.at(side).no_verdict);
  }
  if (result.verdict != Verdict::equivalent) return result;
  Equivalence::Step worst;
  for (const Equivalence::Step& step : result.steps)
    worst = {0, std::max(worst.distance, step.distance), std::max(worst.limit, step.limit)};
  result.finding = fmt::format(
      "the runs are equivalent: over {}, their gradients differ only within rounding, by at most "
      "{:.2g} of their norm. A difference below {} could have passed",
      counted(std::ssize(result.steps), "step"), worst.distance, percent_text(worst.limit));
  return result;
}

}  // namespace optbench::verify
