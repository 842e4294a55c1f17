// `topology`: the reduced gradient is the one-rank run's, bit for bit or within its summation
// bound. So are the norm and all state, since each step is the reference's at the logical elements.
#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "lib/core/text.h"
#include "lib/verify/bounds/step_bound.h"
#include "lib/verify/verifier.h"

namespace optbench::verify {
namespace {

// In any order of summation, a leaf that passes through k roundings is off by at most (1 + u)^k - 1
// of itself, and sums do not underflow. The division at the root rounds to fp32 and then to the
// dtype, and may underflow in each. The last factor covers the FP64 sum that this is held against.
struct SumBound {
  SumBound(DType dtype, int depth)
      : share(std::pow(1 + unit_roundoff(dtype), depth + 1) * (1 + 0x1p-24) * (1 + 0x1p-32) - 1),
        floor(std::ldexp(1.0, traits(dtype).min_exponent - traits(dtype).mantissa_bits)),
        largest(traits(dtype).max) {}

  double share;  // of the sum of the leaves' magnitudes
  double floor;
  double largest;
};

class TopologyCheck final : public Check {
 public:
  TopologyCheck(const RunLayout& layout, const Mismatches& state)
      : layout_(layout), state_(state), worst_(layout.threads) {}

  void observe(const StepHeader& header, const StepSlice& slice) override {
    const subject::Reduction& sums = slice.reduction;
    if (sums.exact.empty()) {
      gradients_.compare(header, slice, "grad", sums.one_rank, sums.reduced);
      return;
    }
    const SumBound bound(slice.tensor->storage.grad, layout_.summation_depth.value());
    int64_t wrong = 0;
    Failure first;
    for (size_t i = 0; i < sums.reduced.size(); ++i) {
      const double allowed = bound.share * sums.magnitude[i] + bound.floor;
      double ratio = std::fabs(sums.reduced[i] - sums.exact[i]) / allowed;
      // Whether a partial sum overflows depends on the order; a leaf that did cannot be hidden.
      const bool may_overflow =
          !(sums.magnitude[i] * sums.divisor * (1 + bound.share) <= bound.largest);
      if (!std::isfinite(sums.reduced[i]) && may_overflow) ratio = 0;
      if (std::isnan(ratio)) ratio = kInfinity;
      worst_[slice.thread] = std::max(worst_[slice.thread], ratio);
      if (ratio <= 1 || wrong++ > 0) continue;
      first = failure_at(header, slice, "grad", i, sums.exact[i], sums.reduced[i]);
      first.bound = allowed;
    }
    gradients_.add_compared(std::ssize(sums.reduced));
    if (wrong > 0) gradients_.add_wrong(slice.index, wrong, first);
  }

  void conclude(Findings& findings) const override {
    const Mismatches::Total gradients = gradients_.total(layout_);
    const Mismatches::Total state = state_.total(layout_);
    const double worst =
        std::ranges::max(layout_.from_each_rank("the worst gradient", std::ranges::max(worst_)));
    const bool is_bound = layout_.summation_depth.has_value();
    auto value = static_cast<double>(gradients.wrong + state.wrong);
    if (is_bound && (value == 0 || worst > 1)) {
      value = worst;
    } else if (is_bound) {
      value = kInfinity;  // something that has no bound differs
    }
    CheckResult result = judge("topology", value, is_bound ? 1 : 0,
                               gradients.compared > 0 ? gradients.compared + state.compared : 0);
    if (is_bound) result.kind = "bound";
    // A wrong gradient also makes a wrong state, and is the better clue.
    if (gradients.first && (!state.first || gradients.first->step <= state.first->step)) {
      result.failure = gradients.first;
      result.reason =
          fmt::format("{} of {} {}", with_commas(gradients.wrong),
                      counted(gradients.compared, "reduced gradient"),
                      is_bound ? "are beyond the summation bound" : "differ from one rank's");
    } else if (state.first) {
      result.failure = state.first;
      result.reason =
          fmt::format("{} of {} differ from one rank's, although the gradients agreed until then",
                      with_commas(state.wrong), counted(state.compared, "value"));
    }
    findings.checks.push_back(result);
    if (is_bound && layout_.any_storage([&](const Storage& storage) {
          return SumBound(storage.grad, *layout_.summation_depth).share * layout_.microbatches > 1;
        })) {
      findings.warnings.emplace_back(
          "a lost microbatch could go unseen: the summation bound is larger than its share");
    }
  }

 private:
  const RunLayout& layout_;
  const Mismatches& state_;
  Mismatches gradients_;
  std::vector<double> worst_;  // error over bound, for each thread
};

}  // namespace

void add_topology_check(CheckSet& set) {
  // A subject that does not promise the reference's bits has only its gradients compared.
  if (!set.runs("reference") && set.layout.promises.reference_bits)
    check_named("reference").make(set);
  set.add<TopologyCheck>(set.layout, set.from_reference);
}

}  // namespace optbench::verify
