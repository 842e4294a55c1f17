#include "lib/verify/gradient/gradient_causes.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <Eigen/Cholesky>
#include <algorithm>
#include <cmath>
#include <set>

#include "lib/verify/findings.h"

namespace optbench::verify {
namespace {

using Gradients = std::vector<GivenGradient>;
using Cause = std::optional<GradientCause>;
// A set of terms that gets one weight: a rank and a pass, either of which may be kEvery.
using Part = std::pair<int, int64_t>;
using Weights = std::map<Part, double>;

constexpr int kEvery = -1;
constexpr size_t kMostParts = 256;
constexpr size_t kMostListed = 8;
// A fitted weight is off by about the bound itself, and a sum of many by a few times that.
constexpr double kSlackOfFit = 8;

bool all_fit(const Gradients& gradients, const Making& making) {
  return std::ranges::all_of(gradients, [&](const GivenGradient& gradient) {
    return !multiples_of(gradient, making).is_empty();
  });
}

// Least squares for the gradients as a weighted sum of the sums that `makings` give. Each tensor is
// scaled to one size, and there must be far more equations than weights, or anything would fit.
std::optional<Eigen::VectorXd> fitted(const Gradients& gradients,
                                      const std::vector<Making>& makings) {
  const auto count = std::ssize(makings);
  Eigen::MatrixXd normal = Eigen::MatrixXd::Zero(count, count);
  Eigen::VectorXd right = Eigen::VectorXd::Zero(count);
  int64_t equations = 0;
  for (const GivenGradient& gradient : gradients) {
    const auto probes = std::ssize(gradient.entry->kept);
    Eigen::MatrixXd sums = Eigen::MatrixXd::Zero(probes, count);
    Eigen::VectorXd given = Eigen::VectorXd::Zero(probes);
    for (Eigen::Index column = 0; column < count; ++column) {
      for (const ProbeEquation& at : equations_of(gradient, makings[static_cast<size_t>(column)])) {
        sums(static_cast<Eigen::Index>(at.probe), column) = at.sum;
        given(static_cast<Eigen::Index>(at.probe)) = at.given;
      }
    }
    const double size = given.squaredNorm();
    if (size == 0) continue;
    equations += (given.array() != 0).count();
    normal += sums.transpose().lazyProduct(sums) / size;
    right += sums.transpose().lazyProduct(given) / size;
  }
  if (equations < 2 * count + 2) return std::nullopt;
  return normal.ldlt().solve(right);
}

// The weights of the parts, with the largest as 1, if the gradients are their weighted sum.
std::optional<Weights> weights_of(const Gradients& gradients, bool by_rank, bool by_pass) {
  const auto part_of = [=](const PassTerm& term) {
    return Part{by_rank ? term.rank : kEvery, by_pass ? term.pass : kEvery};
  };
  Weights weights;
  for (const GivenGradient& gradient : gradients) {
    for (const PassTerm& term : gradient.sum->terms) weights[part_of(term)] = 0;
  }
  if (weights.size() < 2 || weights.size() > kMostParts) return std::nullopt;
  std::vector<Making> makings;
  for (const auto& entry : weights) {
    const Part part = entry.first;
    makings.push_back({[=](const PassTerm& term) { return part_of(term) == part ? 1 : 0; }});
  }
  const std::optional<Eigen::VectorXd> fit = fitted(gradients, makings);
  if (!fit || !(fit->maxCoeff() > 0)) return std::nullopt;
  const auto holds = [&](const Weights& tried, double slack) {
    return all_fit(
        gradients,
        {.weight = [&](const PassTerm& term) { return tried.at(part_of(term)); }, .slack = slack});
  };
  Weights halves;
  for (Eigen::Index index = 0; auto& [part, weight] : weights) {
    weight = (*fit)(index++) / fit->maxCoeff();
    halves[part] = std::round(2 * weight) / 2;
  }
  if (holds(halves, 1)) return halves;
  return holds(weights, kSlackOfFit) ? std::optional(weights) : std::nullopt;
}

std::vector<Part> parts_with(const Weights& weights, double weight) {
  std::vector<Part> parts;
  for (const auto& entry : weights) {
    if (entry.second == weight) parts.push_back(entry.first);
  }
  return parts;
}

// The parts that are missing, if all others count once.
std::vector<Part> missing_in(const Weights& weights) {
  const std::vector<Part> missing = parts_with(weights, 0);
  return missing.size() + parts_with(weights, 1).size() == weights.size() ? missing
                                                                          : std::vector<Part>{};
}

std::string weights_in_words(const Weights& weights) {
  std::vector<std::string> words;
  for (const auto& entry : weights) {
    if (words.size() <= kMostListed)
      words.push_back(words.size() == kMostListed ? "..." : fmt::format("{:.3g}", entry.second));
  }
  return fmt::format("{}", fmt::join(words, ", "));
}

std::string numbers_in_words(std::vector<int64_t> numbers, int64_t first) {
  for (int64_t& number : numbers) number += first;
  const int64_t last = numbers.back();
  if (numbers.size() > 2 && last - numbers.front() + 1 == std::ssize(numbers))
    return fmt::format("{} to {}", numbers.front(), last);
  if (numbers.size() == 1) return std::to_string(last);
  if (numbers.size() > kMostListed)
    return fmt::format("{}, {} and {} others", numbers[0], numbers[1], numbers.size() - 2);
  numbers.pop_back();
  return fmt::format("{} and {}", fmt::join(numbers, ", "), last);
}

std::vector<int64_t> numbers_of(const std::vector<Part>& parts, bool of_ranks) {
  std::set<int64_t> numbers;
  for (const Part& part : parts) numbers.insert(of_ranks ? part.first : part.second);
  return {numbers.begin(), numbers.end()};
}

std::string ranks_in_words(const std::vector<int64_t>& ranks) {
  return fmt::format("rank{} {}", ranks.size() > 1 ? "s" : "", numbers_in_words(ranks, 0));
}

Cause cause_in_passes(const Gradients& gradients, int64_t passes) {
  const std::optional<Weights> weights = weights_of(gradients, false, true);
  if (!weights) return std::nullopt;
  if (const std::vector<Part> missing = missing_in(*weights); !missing.empty())
    return {{passes_in_words(numbers_of(missing, false), passes) + " missing",
             Allowable::discarded_passes}};
  const auto by_weight = [](const auto& a, const auto& b) { return a.second < b.second - 0.01; };
  const std::string each = "the passes count " + weights_in_words(*weights) + " times";
  if (weights->begin()->second > 0 && std::is_sorted(weights->begin(), weights->end(), by_weight))
    return {{"the gradient is clipped before the last pass, or otherwise scaled down: " + each,
             Allowable::clipping}};
  if (gradients.front().sum->ranks > 1 &&
      std::is_sorted(weights->rbegin(), weights->rend(), by_weight))
    return {{each + ", as when the gradient is summed over ranks after every pass", std::nullopt}};
  return {{each, Allowable::gradient_edits}};
}

Cause cause_in_ranks(const Gradients& gradients) {
  const std::optional<Weights> weights = weights_of(gradients, true, false);
  if (!weights) return std::nullopt;
  const std::vector<Part> missing = missing_in(*weights);
  if (missing.empty())
    return {{fmt::format("the ranks count {} times, as when each is clipped before the reduction",
                         weights_in_words(*weights)),
             Allowable::gradient_edits}};
  return {{fmt::format("{} {} not reduced into rank {}'s gradient",
                       ranks_in_words(numbers_of(missing, true)),
                       missing.size() > 1 ? "were" : "was", gradients.front().rank),
           Allowable::unshared}};
}

Cause cause_in_both(const Gradients& gradients, int64_t passes) {
  const std::optional<Weights> weights = weights_of(gradients, true, true);
  if (!weights) return std::nullopt;
  const std::vector<Part> missing = parts_with(*weights, 0);
  if (missing.empty())
    return {{"the ranks' passes count " + weights_in_words(*weights) +
                 " times, as when the gradient is clipped before the last pass",
             Allowable::gradient_edits}};
  return {{fmt::format("{} missing from {}, as when no reduction follows it",
                       passes_in_words(numbers_of(missing, false), passes),
                       ranks_in_words(numbers_of(missing, true))),
           std::nullopt}};
}

using Added = decltype(Making::added);

// How many times `added` is in the gradients, if that accounts for them.
std::optional<double> share_of(const Gradients& gradients, const Added& added) {
  const auto nothing = [](const PassTerm& /*term*/) { return 0.0; };
  const std::optional<Eigen::VectorXd> fit = fitted(gradients, {{}, {nothing, added}});
  if (!fit) return std::nullopt;
  const double of_sum = (*fit)(0);
  const double share = (*fit)(1);
  const Making making{.weight = [=](const PassTerm& /*term*/) { return of_sum; },
                      .added = [&](const GivenGradient& gradient,
                                   size_t probe) { return share * added(gradient, probe); },
                      .slack = kSlackOfFit};
  return all_fit(gradients, making) ? std::optional(share) : std::nullopt;
}

Cause cause_in_last_step(const Gradients& gradients, const StepLedger* last) {
  if (last == nullptr) return std::nullopt;
  const auto before = [last](const GivenGradient& gradient, size_t probe) -> double {
    const subject::LedgerEntry* entry = last->find(gradient.rank, gradient.name);
    if (entry == nullptr || entry->grad.empty()) return 0;
    return probe < entry->grad.size() ? entry->grad[probe] : std::nan("");
  };
  if (share_of(gradients, before).value_or(0) <= 0) return std::nullopt;
  return {{"the last step's gradient was never cleared, as when zero_grad is missing",
           Allowable::gradient_edits}};
}

Cause cause_in_edits(const Gradients& gradients) {
  if (all_fit(gradients, {.weight = [](const PassTerm& /*term*/) { return -1.0; }}))
    return {{"the gradient is negated", Allowable::gradient_edits}};
  if (all_fit(gradients, {.skips_zeros = true}))
    return {{"some of its elements are set to zero", Allowable::gradient_edits}};
  const std::optional<double> decay = share_of(
      gradients,
      [](const GivenGradient& gradient, size_t probe) { return gradient.entry->kept[probe]; });
  if (!decay) return std::nullopt;
  return {
      {fmt::format("{:.3g} times the weight is added to it", *decay), Allowable::gradient_edits}};
}

}  // namespace

std::string passes_in_words(const std::vector<int64_t>& numbers, int64_t passes) {
  const bool is_one = numbers.size() == 1;
  return fmt::format("pass{} {} of {} {}", is_one ? "" : "es", numbers_in_words(numbers, 1), passes,
                     is_one ? "is" : "are");
}

GradientCause cause_of_gradients(const Gradients& wrong, int64_t passes, const StepLedger* last) {
  Cause cause = cause_in_ranks(wrong);
  if (!cause) cause = cause_in_passes(wrong, passes);
  if (!cause) cause = cause_in_last_step(wrong, last);
  if (!cause && passes > 1) cause = cause_in_both(wrong, passes);
  if (!cause) cause = cause_in_edits(wrong);
  return cause.value_or(GradientCause{std::string(kNoKnownCause), Allowable::gradient_edits});
}

}  // namespace optbench::verify
