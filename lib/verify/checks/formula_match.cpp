// Says which library's order of operations gives the subject's bits, on a sample of its first
// steps. It judges nothing.
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <map>
#include <mutex>

#include "lib/reference/rounding.h"
#include "lib/verify/bounds/step_bound.h"
#include "lib/verify/diagnosis/implementations.h"
#include "lib/verify/verifier.h"

namespace optbench::verify {
namespace {

constexpr int kStepsMatched = 24;
constexpr size_t kSlicesMatched = 32;
// Two formulas agree on some 70% of values by chance; a vector loop and its tail on nearly all.
constexpr double kLeastShare = 0.95;

// optbench's own formula, and then the other programs'.
std::vector<Formula> formulas_for(const reference::Update& update, DType math) {
  std::vector<Formula> formulas =
      implementations_of(update.values.algorithm).formulas(update, math);
  // An element's gradient is already scaled and signed.
  const reference::Update unscaled{update.values, update.t, update.values.maximize ? -1.0F : 1.0F};
  const auto own = [unscaled](Element& e) {
    PerSlot<std::span<float>> moments;
    float* next = e.moments.data();
    for (const SlotSpec& moment : rule_of(unscaled.values).slots)
      moments[moment.slot] = {next++, 1};
    reference::apply(unscaled, {&e.g, 1}, {&e.p, 1}, moments);
  };
  formulas.insert(formulas.begin(), {"optbench's", own});
  return formulas;
}

// As clip_grad_norm_ rounds it.
float pytorch_factor(const StepHeader& header) {
  if (header.max_norm == 0 || !header.report.grad_norm) return header.grad_scale;
  const float clip = 1 / (*header.report.grad_norm + 1e-6F) * static_cast<float>(header.max_norm);
  return std::min(clip, 1.0F) / static_cast<float>(header.loss_scale);
}

class FormulaMatch final : public Check {
 public:
  void begin_step(const StepHeader& header) override { steps_ += header.skipped ? 0 : 1; }

  void observe(const StepHeader& header, const StepSlice& slice) override {
    if (steps_ > kStepsMatched || slice.index >= kSlicesMatched || !is_updated(header, slice))
      return;
    if (implementations_of(slice.tensor->storage.algorithm).formulas == nullptr) return;
    // The weights alone agree under almost any formula.
    const auto& formats = slice.tensor->storage.slots.items;
    const auto is_scaled = [](const auto& format) { return format && format->scaled; };
    if (std::any_of(formats.begin(), formats.end(), is_scaled)) return;
    const reference::Update update = update_of(header, slice);
    const TileInputs in = tile_inputs(slice.tensor->storage, slice.grad, slice.before, 0);
    const float factor =
        slice.tensor->arithmetic.scaling ? pytorch_factor(header) : header.grad_scale;
    const float scale = update.values.maximize ? -factor : factor;
    std::map<std::string_view, std::vector<int64_t>> matches;
    int64_t compared = 0;
    for (const Formula& formula : formulas_for(update, slice.tensor->arithmetic.math)) {
      int64_t& equal = matches[formula.owner].emplace_back();
      compared = 0;
      for (size_t i = 0; i < in.grad.size(); ++i) {
        if (in.grad[i] == 0) continue;
        Element next{in.grad[i] * scale, in.weight[i], in.moments_at<float>(i)};
        formula.apply(next);
        compare(slice, i, next, compared, equal);
      }
    }
    const std::lock_guard lock(mutex_);
    compared_ += compared;
    for (const auto& [owner, counts] : matches) {
      std::vector<int64_t>& totals = equal_[owner][update.values.algorithm];
      totals.resize(counts.size());
      std::ranges::transform(totals, counts, totals.begin(), std::plus());
    }
  }

  void conclude(Findings& findings) const override {
    if (compared_ == 0) return;
    // For each rule, a program counts with the best of its formulas.
    std::map<std::string_view, int64_t> scores;
    int64_t most = 0;
    for (const auto& [owner, rules] : equal_) {
      for (const auto& entry : rules) scores[owner] += std::ranges::max(entry.second);
      most = std::max(most, scores[owner]);
    }
    const double share = static_cast<double>(most) / static_cast<double>(compared_);
    std::vector<std::string_view> names;
    for (const auto& [owner, score] : scores) {
      if (compared_ - score <= 2 * (compared_ - most) + 2) names.push_back(owner);
    }
    if (share < kLeastShare) {
      findings.formula = "no known formula gives these bits";
    } else if (names.size() > 2) {
      findings.formula = "these values cannot tell the known formulas apart";
    } else {
      findings.formula = fmt::format("{} formula matches {:g}% of the sampled values bit for bit",
                                     fmt::join(names, " or "), std::floor(1000 * share) / 10);
    }
  }

 private:
  static void compare(const StepSlice& slice, size_t i, const Element& next, int64_t& compared,
                      int64_t& equal) {
    const Storage& storage = slice.tensor->storage;
    const auto count = [&](Slot slot, float value) {
      if (!storage.has(slot)) return;
      const SlotFormat& format = storage.format(slot);
      if (format.rounding == Rounding::stochastic && !format.lossless()) return;
      ++compared;
      equal += same_bits(reference::nearest(format.dtype, value), slice.after[slot][i]) ? 1 : 0;
    };
    count(storage.weight(), next.p);
    // Only averages are counted: a maximum mostly stays as it was, under any formula.
    for (const SlotSpec& moment : storage.rule().slots) {
      if (!moment.beta.empty())
        count(moment.slot, next.moments.at(storage.rule().position_of(moment.slot)));
    }
  }

  int64_t steps_ = 0;
  std::mutex mutex_;
  int64_t compared_ = 0;
  // The values that each formula gave exactly, by program and by rule.
  std::map<std::string_view, std::map<Algorithm, std::vector<int64_t>>> equal_;
};

}  // namespace

void add_formula_match(CheckSet& set) { set.add<FormulaMatch>(); }

}  // namespace optbench::verify
