// The search has two rounds. Every format of the moments, and every lossy master, first runs on a
// small probe. The cheapest candidate that is left then runs on larger probes, and if it fails
// there the next is tried. A few recorded steps that are simply repeated would move each weight in
// a straight line, beside which rounding noise looks small. So the larger probes take each Course
// of stand_in_gradients.h, and for lossy weights a decaying lr too. The worst error counts.
#include "lib/advise/advice.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "lib/advise/frameworks.h"
#include "lib/advise/trial.h"
#include "lib/core/host/host.h"
#include "lib/core/host/thread_pool.h"
#include "lib/run/drift_probe.h"
#include "lib/run/drift_verdict.h"

namespace optbench::advise {
namespace {

using Standing = Candidate::Standing;

// It bounds the time. Candidates that are still open after this many are not recommended.
constexpr size_t kMostConfirmations = 8;

// All lossless masters give the same trial.
suite::AxisValues with_plain_master(suite::AxisValues formats) {
  formats["main_params_dtype"] = "fp32";
  return formats;
}

// The errors of the moments and of the weights are nearly independent. So a quick trial of each
// alone screens all of their combinations.
std::vector<suite::AxisValues> parts_of(const Candidate& candidate) {
  const suite::AxisValues& formats = candidate.formats;
  std::vector<suite::AxisValues> parts;
  if (candidate.has_lossy_moments) {
    suite::AxisValues& moments = parts.emplace_back(with_plain_master(formats));
    // Beside 8-bit codes, stochastic rounding is possible only for weights with no master.
    if (moments["exp_avg_dtype"] == "8bit" || moments["exp_avg_sq_dtype"] == "8bit")
      moments["rounding"] = "nearest";
  }
  if (candidate.has_lossy_weights)
    parts.push_back({{"main_params_dtype", formats.at("main_params_dtype")},
                     {"rounding", formats.at("rounding")}});
  return parts;
}

// Why the evidence can fail the candidate's moments but cannot pass them; empty if it can do both.
std::string blind_spot_of(const Job& job, const Candidate& candidate) {
  // A sample has a narrower range than its tensor.
  if (run::has_tensor_scaled_moment(job.config_with(candidate.formats)))
    return "a sample cannot pass one scale for a tensor";
  // A checkpoint's moments are averages over many steps. They hide the single steps in which a
  // block's range is wide enough for so few bits to underflow.
  const std::string& second = candidate.formats.at("exp_avg_sq_dtype");
  const bool is_from_moments = job.evidence.kind == "checkpoint" &&
                               std::ranges::any_of(job.families, &Family::has_own_gradients);
  if (is_from_moments && (second == "8bit" || second == "fp8"))
    return "it takes a trace to pass 8 bits for v";
  return "";
}

class Search {
 public:
  Search(const Job& job, Advice& advice)
      : job_(job),
        advice_(advice),
        pool_(job.config.threads > 0 ? job.config.threads : usable_cores()) {}

  void screen() {
    const std::string obstacle = job_.obstacle_to_narrow_weights();
    std::map<suite::AxisValues, size_t> positions;
    std::vector<Trial> trials;
    for (Candidate& candidate : advice_.candidates) {
      if (candidate.is_lossless()) {
        candidate.standing = Standing::safe;
        candidate.error = candidate.unmixed_error = 0;
      } else if (candidate.has_lossy_weights && !obstacle.empty()) {
        leave_unjudged(obstacle, candidate);
      }
      if (candidate.standing != Standing::open) continue;
      for (const suite::AxisValues& part : parts_of(candidate)) {
        if (positions.emplace(part, trials.size()).second)
          trials.push_back({part, narrow_families(candidate)});
      }
    }
    const std::vector<TrialResult> results = run_all(trials);
    for (Candidate& candidate : advice_.candidates) {
      if (candidate.standing != Standing::open) continue;
      std::vector<FamilyError> errors(job_.families.size());
      for (const suite::AxisValues& part : parts_of(candidate))
        combine(results[positions.at(part)], errors,
                [](double a, double b) { return std::hypot(a, b); });
      apply(errors, candidate);
      const std::string blind_spot = blind_spot_of(job_, candidate);
      if (candidate.standing != Standing::open || blind_spot.empty()) continue;
      if (candidate.reason.empty()) {
        leave_unjudged(blind_spot, candidate);
      } else {
        candidate.standing = Standing::unsafe;
      }
    }
  }

  // The cheapest safe candidate that `accepts` takes. A trial only ever makes a candidate dearer or
  // rules it out, so the first to be found safe is the cheapest.
  template <class Accepts>
  std::optional<size_t> cheapest(Accepts accepts) {
    std::vector<Candidate>& all = advice_.candidates;
    while (true) {
      std::optional<size_t> best;
      for (size_t index = 0; index < all.size(); ++index) {
        const Standing standing = all[index].standing;
        if ((standing == Standing::open || standing == Standing::safe) &&
            (!best || all[index].bytes < all[*best].bytes) && accepts(all[index]))
          best = index;
      }
      if (!best || all[*best].standing == Standing::safe) return best;
      confirm(all[*best]);
    }
  }

 private:
  static void leave_unjudged(std::string reason, Candidate& candidate) {
    candidate.standing = Standing::unjudged;
    candidate.reason = std::move(reason);
  }

  // Joins a trial's errors to those so far. Each family keeps the cause of the larger.
  template <class Join>
  static void combine(const TrialResult& result, std::vector<FamilyError>& errors, Join join) {
    for (size_t index = 0; index < errors.size(); ++index) {
      const FamilyError& other = result.errors[index];
      if (other.update_error > errors[index].update_error) errors[index].cause = other.cause;
      errors[index].update_error = join(errors[index].update_error, other.update_error);
    }
  }

  std::vector<size_t> narrow_families(const Candidate& candidate) const {
    std::vector<size_t> families;
    for (size_t index = 0; index < job_.families.size(); ++index) {
      if (std::ranges::count(candidate.in_fp32, index) == 0) families.push_back(index);
    }
    return families;
  }

  std::vector<TrialResult> run_all(const std::vector<Trial>& trials) {
    std::vector<TrialResult> results(trials.size());
    pool_.for_each(trials.size(), [&](size_t index, size_t /*thread*/) {
      results[index] = run_trial(job_, trials[index]);
    });
    for (const TrialResult& result : results)
      advice_.probe_elements = std::max(advice_.probe_elements, result.elements);
    return results;
  }

  // Keeps in fp32 each family whose error is too large. The candidate is unsafe if one cannot be
  // named, or if that leaves it fewer than half of the weights. Gives whether all were within.
  bool apply(const std::vector<FamilyError>& errors, Candidate& candidate) const {
    const size_t kept_before = candidate.in_fp32.size();
    double largest_within = 0;
    for (const size_t index : narrow_families(candidate)) {
      const Family& family = job_.families[index];
      const double error = errors[index].update_error;
      const bool is_worst = error >= candidate.unmixed_error.value_or(0);
      if (is_worst) candidate.unmixed_error = error;
      if (error <= advice_.allowed_error) {
        largest_within = std::max(largest_within, error);
        continue;
      }
      if (is_worst) candidate.reason = fmt::format("{} in {}", errors[index].cause, family.label);
      if (!family.can_stay_in_fp32()) candidate.standing = Standing::unsafe;
      candidate.in_fp32.push_back(index);
    }
    candidate.error = std::max(candidate.error.value_or(0), largest_within);
    if (candidate.in_fp32.size() == kept_before) return true;
    std::ranges::sort(candidate.in_fp32);
    int64_t balance = 0;
    for (size_t index = 0; index < job_.families.size(); ++index) {
      const Family& family = job_.families[index];
      const bool is_narrow = std::ranges::count(candidate.in_fp32, index) == 0;
      if (family.can_be_judged()) balance += is_narrow ? family.elements : -family.elements;
    }
    if (balance < 0) candidate.standing = Standing::unsafe;
    if (candidate.standing == Standing::open)
      candidate.bytes = job_.state_bytes_per_param(mixed_formats(job_, candidate));
    return false;
  }

  // The thorough trials, of the formats together. A candidate that has to keep more families in
  // fp32 stays open, at its new cost.
  void confirm(Candidate& candidate) {
    const std::pair key(
        candidate.has_lossy_weights ? candidate.formats : with_plain_master(candidate.formats),
        narrow_families(candidate));
    if (!confirmations_.contains(key)) {
      if (confirmations_.size() >= kMostConfirmations)
        return leave_unjudged("there was no time for a thorough trial", candidate);
      std::vector<Trial> trials{{key.first, key.second, Course::wandering, false, true},
                                {key.first, key.second, Course::steady, false, true}};
      if (candidate.has_lossy_weights)
        trials.push_back({key.first, key.second, Course::wandering, true, true});
      confirmations_[key] = run_all(trials);
    }
    const std::vector<TrialResult>& results = confirmations_.at(key);
    std::vector<FamilyError> errors(job_.families.size());
    for (const TrialResult& result : results)
      combine(result, errors, [](double a, double b) { return std::max(a, b); });
    candidate.error.reset();
    if (!apply(errors, candidate)) return;
    candidate.standing = Standing::safe;
    if (!std::ranges::all_of(results, &TrialResult::has_settled))
      leave_unjudged("the error is still rising", candidate);
  }

  const Job& job_;
  Advice& advice_;
  ThreadPool pool_;
  // By the formats and the families that are stored in them.
  std::map<std::pair<suite::AxisValues, std::vector<size_t>>, std::vector<TrialResult>>
      confirmations_;
};

// Why a framework has nothing safe to offer.
std::string excuse_of(const Job& job, const Advice& advice, const Framework& framework) {
  for (Candidate candidate : advice.candidates) {
    candidate.in_fp32.clear();
    if (candidate.is_lossless() || framework.spelling(job, candidate).empty()) continue;
    // The moments alone, beside a lossless master, may have been judged where the weights were not.
    const auto alone = std::ranges::find_if(advice.candidates, [&](const Candidate& other) {
      return !other.has_lossy_weights && with_plain_master(other.formats) == parts_of(candidate)[0];
    });
    if (alone != advice.candidates.end() && alone->unmixed_error > advice.allowed_error)
      return fmt::format("its 8-bit moments are not safe here (update error {:.2g})",
                         alone->unmixed_error.value_or(0));
    return fmt::format("its 8-bit optimizer was not shown to be safe: {}", candidate.reason);
  }
  return "it has none of these formats for this job";
}

}  // namespace

Advice advice_for(const Job& job) {
  Advice advice;
  advice.candidates = candidates_for(job);
  advice.allowed_error = job.config.checks.max_drift / run::kResamplingMargin;
  Search search(job, advice);
  search.screen();
  const std::optional<size_t> chosen = search.cheapest([](const Candidate&) { return true; });
  if (!chosen) throw std::logic_error("fp32 state is not among the candidates");
  advice.chosen = *chosen;
  for (const Framework& framework : frameworks()) {
    const std::optional<size_t> own = search.cheapest(
        [&](const Candidate& candidate) { return !framework.spelling(job, candidate).empty(); });
    advice.offers.push_back({framework.name, own,
                             own ? framework.spelling(job, advice.candidates[*own])
                                 : excuse_of(job, advice, framework)});
  }
  advice.present_bytes = job.state_bytes_on_rank(job.present_formats());
  advice.chosen_bytes =
      job.state_bytes_on_rank(mixed_formats(job, advice.candidates[advice.chosen]));
  return advice;
}

}  // namespace optbench::advise
