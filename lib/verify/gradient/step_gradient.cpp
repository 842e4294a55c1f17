#include "lib/verify/gradient/step_gradient.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <set>
#include <utility>

#include "lib/core/text.h"
#include "lib/verify/checks/norm_verdict.h"
#include "lib/verify/gradient/gradient_causes.h"

namespace optbench::verify {
namespace {

constexpr const char* kNotOneMultiple = "the gradients are different multiples of their passes";
constexpr double kNoMultiple = 0x1p-40;

bool has_values(const subject::Probes& values) {
  return std::ranges::any_of(values, [](float value) { return std::fabs(value) > 0; });
}

decltype(Making::weight) from_pass(int64_t first) {
  return [first](const PassTerm& term) { return term.pass >= first ? 1 : 0; };
}

class GradientJudge {
 public:
  GradientJudge(int64_t step, StepLedger& ledger, const StepLedger* last, JobFaults& allowances)
      : step_(step), ledger_(ledger), last_(last), allowances_(allowances) {
    result_.passes = ledger.passes();
    // Replicas that got the same gradient are judged once.
    std::map<const PassSum*, const subject::LedgerEntry*> firsts;
    for (const GivenGradient& gradient : ledger.match()) {
      const auto [first, is_new] = firsts.try_emplace(gradient.sum, gradient.entry);
      if (is_new || first->second->grad != gradient.entry->grad ||
          first->second->clipped_by != gradient.entry->clipped_by)
        admit(gradient);
    }
  }

  StepGradient judge() {
    if (gradients_.empty()) return std::move(result_);
    if (!find_making()) blame_sums();
    result_.may_hide_a_pass = std::ranges::none_of(
        gradients_, [&](const GivenGradient& gradient) { return shows_last_term(gradient); });
    find_multiple();
    if (result_.faults.empty()) compare_clip_factors();
    if (result_.faults.empty() && is_all_cleared())
      result_.discarded += std::exchange(result_.passes, 0);
    for (const GivenGradient& gradient : gradients_) {
      result_.compared += std::ssize(equations_of(gradient, making_));
      result_.ranks = std::max(result_.ranks, gradient.sum->ranks);
      result_.judged.push_back(gradient.name);
    }
    return std::move(result_);
  }

 private:
  // A gradient that no pass made was set by hand, unless it is still the last step's.
  bool is_left_over(const GivenGradient& gradient) const {
    const subject::LedgerEntry* before =
        last_ == nullptr ? nullptr : last_->find(gradient.rank, gradient.name);
    if (before == nullptr || before->rows.empty()) return false;
    const auto count = std::min(std::ssize(before->grad), std::ssize(gradient.entry->grad));
    return count > 0 && std::equal(before->grad.begin(), before->grad.begin() + count,
                                   gradient.entry->grad.begin());
  }

  void admit(GivenGradient gradient) {
    if (gradient.wider != nullptr && multiples_of(gradient).is_empty()) {
      GivenGradient wide = gradient;
      wide.sum = gradient.wider;
      if (!multiples_of(wide).is_empty()) gradient = wide;
    }
    const bool has_no_pass = gradient.sum->terms.empty();
    if (!gradient.sum->unseen.empty()) {
      result_.unseen[gradient.name] = gradient.sum->unseen;
    } else if (has_no_pass && has_values(gradient.entry->grad) && !is_left_over(gradient)) {
      result_.unseen[gradient.name] = "no backward pass made them";
    } else if (!has_no_pass || has_values(gradient.entry->grad)) {
      gradients_.push_back(gradient);
    }
  }

  bool is_excused(const GivenGradient& gradient) const {
    return allowances_.covers(Allowable::gradient_edits, gradient.name);
  }

  bool all_fit(const Making& making) const {
    return std::ranges::all_of(gradients_, [&](const GivenGradient& gradient) {
      return is_excused(gradient) || !multiples_of(gradient, making).is_empty();
    });
  }

  // Whether the gradients fit with one multiple, or with the one that repeated terms would give.
  bool all_agree(const Making& making) const {
    std::array<Multiples, 2> common;
    for (const GivenGradient& gradient : gradients_) {
      const Multiples own = is_excused(gradient) ? Multiples{} : multiples_of(gradient, making);
      common = {common[0].within(own),
                common[1].within(own.times(static_cast<double>(gradient.sum->repeats)))};
      if (common[0].is_empty() && common[1].is_empty()) return false;
    }
    return true;
  }

  bool has_non_finite_pass(int64_t begin, int64_t end) const {
    const auto is_finite = [](float value) { return std::isfinite(value); };
    return std::ranges::any_of(gradients_, [&](const GivenGradient& gradient) {
      return std::ranges::any_of(gradient.sum->terms, [&](const PassTerm& term) {
        return term.pass >= begin && term.pass < end &&
               !std::ranges::all_of(*term.values, is_finite);
      });
    });
  }

  // Adopts the making if it fits all the passes, or those after some that were cleared. A pass that
  // is not finite leaves no equation, so the passes after it are tried first.
  bool adopts(Making making) {
    const int64_t passes = ledger_.passes();
    int64_t start = 0;
    for (int64_t cleared = 1; cleared < passes; ++cleared) {
      if (has_non_finite_pass(cleared - 1, cleared)) start = cleared;
    }
    for (int64_t turn = 0; turn < passes; ++turn) {
      const int64_t cleared = (start + turn) % passes;
      making.weight = from_pass(cleared);
      if (!all_agree(making)) continue;
      adopt(making, cleared);
      return true;
    }
    return false;
  }

  // Gives true if each gradient is some multiple of its own sum.
  bool find_making() {
    if (adopts({})) return true;
    if (const std::optional<double> limit = clamp(); limit && adopts({.clamp = *limit}))
      return true;
    if (all_fit({})) return true;
    // A GAN's cleared passes are no part of whatever else is wrong.
    const std::vector<int64_t>& handovers = first_file().handovers;
    if (handovers.empty() || !all_fit({from_pass(handovers.back())})) return false;
    adopt({from_pass(handovers.back())}, handovers.back());
    return true;
  }

  // Whether the loss of its last term would take the gradient beyond its bound.
  bool shows_last_term(const GivenGradient& gradient) const {
    if (gradient.sum->terms.empty()) return false;
    const PassTerm& last = gradient.sum->terms.back();
    return std::ranges::any_of(equations_of(gradient, making_), [&](const ProbeEquation& at) {
      return std::fabs((*last.values)[at.probe]) * last.share > 2 * at.error;
    });
  }

  bool is_all_cleared() const {
    const auto has_gradient = [](const GivenGradient& gradient) {
      return has_values(gradient.entry->grad);
    };
    // A sum that is not zero leaves c below any that a job could mean.
    const auto needs_one = [&](const GivenGradient& gradient) {
      return multiples_of(gradient, making_).most < kNoMultiple;
    };
    return std::ranges::none_of(gradients_, has_gradient) &&
           std::ranges::any_of(gradients_, needs_one) && !has_non_finite_pass(0, ledger_.passes());
  }

  // The largest magnitude, if it looks like a limit: several elements have it, or it has two
  // digits.
  std::optional<double> clamp() const {
    float largest = 0;
    std::set<std::pair<std::string, size_t>> places;
    for (const GivenGradient& gradient : gradients_) {
      for (size_t probe = 0; probe < gradient.entry->grad.size(); ++probe) {
        const float size = std::fabs(gradient.entry->grad[probe]);
        if (size > largest) places.clear();
        largest = std::fmax(largest, size);
        if (size == largest) places.emplace(gradient.name, probe);
      }
    }
    const bool is_round =
        static_cast<float>(parse_real(fmt::format("{:.2g}", largest)).value_or(0)) == largest;
    return largest > 0 && (places.size() > 1 || is_round) ? std::optional(largest) : std::nullopt;
  }

  const subject::LedgerFile& first_file() const { return ledger_.files().begin()->second; }

  void adopt(const Making& making, int64_t cleared) {
    making_ = making;
    if (std::isfinite(making.clamp)) result_.clamp = making.clamp;
    result_.is_rounded = making.dtype.has_value();
    result_.passes -= cleared;
    const subject::LedgerFile& file = first_file();
    // The passes that reached another optimizer's tensors, if they come first and others follow.
    const auto foreign = std::ssize(file.shared);
    const bool are_first =
        foreign > 0 && file.shared.back() == foreign - 1 && foreign < ledger_.passes();
    if (std::ranges::count(file.handovers, cleared) > 0 || (are_first && cleared == foreign)) {
      result_.handed_over = cleared;
    } else if (!has_non_finite_pass(0, cleared)) {
      result_.discarded = cleared;
    }
    if (cleared == 0 && are_first && std::ranges::count(file.handovers, foreign) > 0)
      result_.leaked = foreign;
  }

  // The probe that is furthest beyond its bound, for the multiple that fits the gradient best.
  Failure worst_of(const GivenGradient& gradient, std::optional<double> multiple) const {
    const std::vector<ProbeEquation> equations = equations_of(gradient, making_);
    double products = 0;
    double squares = 0;
    for (const ProbeEquation& at : equations) {
      products += at.given * at.sum;
      squares += at.sum * at.sum;
    }
    const double c = multiple.value_or(squares > 0 ? std::fabs(products) / squares : 1);
    const double clip = gradient.entry->clipped_by;
    Failure worst{step_, gradient.rank, gradient.name, kWholeTensor, "an element of the gradient"};
    double largest = -1;
    for (const ProbeEquation& at : equations) {
      const double bound = c * at.error + at.absolute;
      const double excess = std::fabs(at.given - c * at.sum) / bound;
      if (!(excess > largest)) continue;
      largest = excess;
      worst.expected = clip * c * at.sum;
      worst.actual = clip * at.given;
      worst.bound = clip * bound;
    }
    return worst;
  }

  void blame_sums() {
    std::vector<GivenGradient> wrong;
    for (const GivenGradient& gradient : gradients_) {
      if (!is_excused(gradient) && multiples_of(gradient, making_).is_empty() &&
          (wrong.empty() || wrong.front().rank == gradient.rank))
        wrong.push_back(gradient);
    }
    const GradientCause cause = cause_of_gradients(wrong, ledger_.passes(), last_);
    // A job may reduce in 16 bits by hand. That bound is far wider, so any known cause comes first.
    if (cause.words == kNoKnownCause && !first_file().factor && ledger_.files().size() > 1 &&
        (adopts({.dtype = DType::bf16}) || adopts({.dtype = DType::fp16})))
      return;
    for (const GivenGradient& gradient : wrong)
      result_.faults.push_back(
          {"gradient", cause.kind, kNotTheSum, cause.words, worst_of(gradient, std::nullopt)});
  }

  // The range that most of the ranges share; of two such, the lower, as a mean is below a sum.
  static Multiples most_common(const std::vector<Multiples>& ranges) {
    std::vector<std::pair<double, int>> ends;
    for (const Multiples& range : ranges) {
      if (!range.is_known()) continue;
      ends.emplace_back(range.least, -1);
      ends.emplace_back(range.most, 1);
    }
    std::sort(ends.begin(), ends.end());
    Multiples best;
    for (int open = 0, most = 0, index = 0; const auto& [value, closes] : ends) {
      open -= closes;
      ++index;
      if (open > most)
        std::tie(most, best) =
            std::pair(open, Multiples{value, ends[static_cast<size_t>(index)].first});
    }
    return best;
  }

  void find_multiple() {
    std::array<std::vector<Multiples>, 2> ranges;  // with repeated terms counted each, and once
    for (const GivenGradient& gradient : gradients_) {
      const Multiples& own = ranges[0].emplace_back(multiples_of(gradient, making_));
      ranges[1].push_back(own.times(static_cast<double>(gradient.sum->repeats)));
      if (own.is_empty()) allowances_.excuses(Allowable::gradient_edits, gradient.name);
    }
    std::array<std::vector<size_t>, 2> outliers;
    std::array<Multiples, 2> common{most_common(ranges[0]), most_common(ranges[1])};
    for (size_t way = 0; way < 2; ++way) {
      for (size_t index = 0; index < gradients_.size(); ++index) {
        const Multiples& own = ranges.at(way)[index];
        if (!own.is_empty() && own.within(common.at(way)).is_empty())
          outliers.at(way).push_back(index);
      }
    }
    const size_t way = outliers[1].size() < outliers[0].size() ? 1 : 0;
    result_.multiples = common.at(way);
    if (!result_.faults.empty()) return;
    std::map<int, size_t> agreeing;  // by rank
    for (size_t index = 0; index < gradients_.size(); ++index) {
      const Multiples& own = ranges.at(way)[index];
      agreeing[gradients_[index].rank] +=
          own.is_known() && !own.within(common.at(way)).is_empty() ? 1U : 0U;
    }
    for (const size_t index : outliers.at(way))
      blame_multiple(gradients_[index], ranges.at(way)[index],
                     agreeing[gradients_[index].rank] == 0);
  }

  // The clipping that was seen is divided out of each rank's part, so it must be the same on all.
  void compare_clip_factors() {
    std::map<const PassSum*, const GivenGradient*> firsts;
    for (const GivenGradient& gradient : gradients_) {
      if (!has_values(gradient.entry->grad)) continue;
      const GivenGradient& first = *firsts.try_emplace(gradient.sum, &gradient).first->second;
      const double expected = first.entry->clipped_by;
      const double actual = gradient.entry->clipped_by;
      const double limit = NormVerdict::tolerance(expected, gradient.dtype, 2 * kNormRoundings);
      if (!(std::fabs(actual - expected) > limit)) continue;
      result_.faults.push_back(
          {"gradient",
           Allowable::clipping,
           kNotOneMultiple,
           fmt::format(
               "ranks {} and {} clip {} by different factors, as when each takes a norm of its own",
               first.rank, gradient.rank, gradient.name),
           {step_, gradient.rank, gradient.name, kWholeTensor, "the clipping's factor", expected,
            actual, limit}});
    }
  }

  void blame_multiple(const GivenGradient& gradient, const Multiples& own, bool is_whole_rank) {
    const Multiples& common = result_.multiples;
    const Multiples ratios{own.least / common.most, own.most / common.least};
    const auto ranks = static_cast<double>(gradient.sum->ranks);
    std::string what =
        fmt::format("gets {:.3g} times the multiple that the rest get{}", ratios.middle(),
                    ranks > 1 ? fmt::format(", on rank {}", gradient.rank) : "");
    Allowable kind = Allowable::gradient_edits;
    if (!has_values(gradient.entry->grad)) {
      what = "gets backward passes, and its gradient does not reach the optimizer";
    } else if (gradient.wider != nullptr && gradient.sum->ranks == 1) {
      what = "is not reduced over ranks, while the rest are";
      kind = Allowable::unshared;
    } else if (ranks > 1 && ratios.contains(ranks)) {
      what = "is summed over ranks and the rest averaged";
    } else if (ranks > 1 && ratios.contains(1 / ranks)) {
      what = "is averaged over ranks and the rest summed";
    } else if (is_whole_rank) {
      what += ": the ranks scale their parts differently, as when each clips by a norm of its own";
    }
    result_.faults.push_back({"gradient", kind, kNotOneMultiple,
                              fmt::format("{} {}", gradient.name, what),
                              worst_of(gradient, common.middle())});
  }

  int64_t step_;
  StepLedger& ledger_;
  const StepLedger* last_;
  JobFaults& allowances_;
  std::vector<GivenGradient> gradients_;
  Making making_;
  StepGradient result_;
};

}  // namespace

StepGradient judge_step_gradient(int64_t step, StepLedger& ledger, const StepLedger* last,
                                 JobFaults& allowances) {
  return GradientJudge(step, ledger, last, allowances).judge();
}

}  // namespace optbench::verify
