// The update error is |dp - dp_fp32| / |dp_fp32|, where dp is the final weight minus the initial
// one. The weight is the master wherever there is one, so an FP8 parameter's rounding does not
// enter it. Weights that are not finite in both runs are left out.
//
// A small tensor hardly shows in the overall error: a norm's gains can stand still in a model that
// scores 0.01. So each tensor has a limit too.
#include "lib/verify/checks/drift_check.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>

#include "lib/core/host/vectorised.h"
#include "lib/core/text.h"
#include "lib/verify/diagnosis/drift_causes.h"
#include "lib/verify/mismatches.h"
#include "lib/verify/verifier.h"

namespace optbench::verify {
namespace {

constexpr int64_t kSampledSteps = 20;
// An error that grew by more than this over the second half of the run has not settled.
constexpr double kStillRising = 1.25;
// A rising error is no pass if it would reach the limit within this many doublings of the run.
constexpr int kDoublingsAhead = 4;
// A tensor fails its case at this many times the limit. Where a format's overall error is right at
// the limit, one element's error is five times as large with a chance of 6e-7.
constexpr double kTensorFactor = 5;

struct Sums {
  int64_t compared = 0;
  double squared_error = 0;
  double squared_update = 0;
  double farthest = 0;  // the largest squared_update at any sampled step
  PerSlot<StateSums> states;
  StateSums grad;

  void add(const Sums& other) {
    compared += other.compared;
    squared_error += other.squared_error;
    squared_update += other.squared_update;
    farthest += other.farthest;
    for (const Slot slot : kSlots) states[slot].add(other.states[slot]);
    grad.add(other.grad);
  }

  double update_error() const {
    return squared_error == 0 ? 0 : std::sqrt(squared_error / squared_update);
  }

  DriftMetrics metrics() const {
    DriftMetrics result{update_error(), {}};
    for (const Slot slot : kSlots) {
      if (states[slot].updates == 0) continue;
      result.causes.emplace_back(name_of(slot), states[slot].causes(!is_weight(slot)));
    }
    if (grad.updates > 0) result.causes.emplace_back("grad", grad.causes(false));
    return result;
  }
};

struct WorstElement {
  double error = 0;
  size_t offset = 0;
  float expected = 0;
  float actual = 0;
};

// A slice's weights in both runs. Each run's update is taken from its own start: a lossy master
// begins a rounding away.
struct WeightPaths {
  std::span<const float> start;
  std::span<const float> now;
  std::span<const float> fp32_start;
  std::span<const float> fp32_now;

  double update(size_t i) const { return static_cast<double>(fp32_now[i]) - fp32_start[i]; }
  double error(size_t i) const { return static_cast<double>(now[i]) - start[i] - update(i); }
};

struct UpdateSquares {
  double error = 0;
  double update = 0;
  int64_t compared = 0;
};

// The error is not finite if any weight is not, and the sums are then of no use.
OPTBENCH_VECTORISED UpdateSquares sum_finite_updates(const WeightPaths weights) {
  double errors = 0;
  double updates = 0;
  for (size_t i = 0; i < weights.now.size(); ++i) {
    errors += weights.error(i) * weights.error(i);
    updates += weights.update(i) * weights.update(i);
  }
  return {errors, updates, std::ssize(weights.now)};
}

// The same sums for any weights, and the worst element.
std::pair<UpdateSquares, WorstElement> sum_any_updates(const WeightPaths weights) {
  UpdateSquares sums;
  WorstElement worst;
  for (size_t i = 0; i < weights.now.size(); ++i) {
    const double update = weights.update(i);
    double error = std::fabs(weights.error(i));
    if (!std::isfinite(error)) {
      if (!std::isfinite(weights.now[i]) && !std::isfinite(weights.fp32_now[i])) continue;
      error = std::numeric_limits<double>::infinity();
    }
    ++sums.compared;
    sums.error += error * error;
    if (std::isfinite(update)) sums.update += update * update;
    if (error > worst.error) worst = {error, i, weights.fp32_now[i], weights.now[i]};
  }
  return {sums, worst};
}

class DriftCheck final : public Check {
 public:
  DriftCheck(const RunLayout& layout, const Fp32Run& run, UnroundedStep& unrounded,
             double max_drift)
      : layout_(layout),
        run_(run),
        unrounded_(unrounded),
        max_drift_(max_drift),
        fp32_start_(layout),
        other_starts_(layout.is_streamed() ? layout.threads : layout.slices.size()),
        sums_(layout.slices.size()),
        worst_(layout.slices.size()) {}

  void begin_step(const StepHeader& header) override {
    // Evenly spaced, and always the last.
    const auto mark = [&](int64_t iteration) {
      return iteration * kSampledSteps / layout_.iterations;
    };
    sampling_ = mark(header.iteration) > mark(header.iteration - 1);
    if (!header.skipped) applied_ = header.step;
    step_sizes_.resize(header.groups.size());
    for (size_t group = 0; group < header.groups.size(); ++group) {
      const Hyperparameters& values = header.groups[group];
      horizon_ = std::max(horizon_, drift_horizon(values));
      if (rule_of(values).steps_by_lr) step_sizes_[group] = std::max(step_sizes_[group], values.lr);
    }
  }

  void recall(const StepHeader& earlier, const StepSlice& slice) override {
    if (earlier.iteration == 1) keep_starts(slice);
  }

  void observe(const StepHeader& header, const StepSlice& slice) override {
    const Storage& storage = slice.tensor->storage;
    // Two honest bf16 iterations can differ by more than the limit, and here no format loses a bit.
    if (storage.rule().reach == Reach::matrix && !layout_.promises.reference_bits &&
        should_equal_fp32(storage))
      return;
    const Slot weight = storage.weight();
    if (header.iteration == 1) keep_starts(slice);
    Sums& sums = sums_[slice.index];
    const bool is_last = header.iteration == layout_.iterations;
    if (sampling_) compare_updates(slice, is_last);
    if (is_last) {
      for (const Slot slot : kMoments) {
        if (slice.tensor->storage.has(slot))
          sum_magnitudes(slice.after[slot], run_.state(slice, slot), sums.states[slot]);
      }
    }
    // Causes are counted at every step: a few underflows in the first ones can do all the harm.
    if (slice.tensor->storage.grad != DType::fp32) {
      count_causes(slice.unnarrowed_grad, slice.unnarrowed_grad, slice.grad, sums.grad);
    }
    if (!is_updated(header, slice)) return;
    const subject::StateView unrounded = unrounded_.of(header, slice);
    for (const Slot slot : kSlots) {
      if (slot == Slot::param && slot != weight) continue;
      count_causes(slice.before[slot], unrounded[slot], slice.after[slot], sums.states[slot]);
    }
  }

  void end_step(const StepHeader& header) override {
    if (sampling_) curve_.emplace_back(header.iteration, total().update_error());
  }

  void conclude(Findings& findings) const override {
    const Sums all = total();
    const std::vector<Sums> tensors = by_tensor();
    Drift drift{all.metrics(), {}, curve_};
    for (size_t index = 0; index < tensors.size(); ++index) {
      if (tensors[index].compared > 0)
        drift.tensors.emplace_back(layout_.tensors[index].name, tensors[index].metrics());
    }
    drift.has_lossy_state =
        layout_.any_storage([](const Storage& storage) { return !storage.lossless_state(); });
    drift.is_lossy =
        layout_.any_storage([](const Storage& storage) { return !should_equal_fp32(storage); });
    drift.is_short = drift.has_lossy_state && applied_ < horizon_;
    CheckResult result = judge_errors(all, tensors);
    // Twice the skipped steps, since a longer run may skip more.
    if (drift.is_short) drift.next_steps = horizon_ + 2 * (layout_.iterations - applied_);
    if (result.status == Status::pass && drift.is_short) {
      result.status = Status::skip;
      result.reason = short_run_reason(layout_.iterations, applied_, horizon_);
    } else if (result.status == Status::pass && drift.has_lossy_state) {
      judge_growth(result, drift, findings.warnings);
    }
    findings.checks.push_back(result);
    findings.drift = drift;
  }

 private:
  std::vector<float>& other_start(const StepSlice& slice) {
    return other_starts_[layout_.is_streamed() ? slice.thread : slice.index];
  }

  void keep_starts(const StepSlice& slice) {
    std::ranges::copy(slice.initial_weights, fp32_start_.of(slice).begin());
    const std::span<const float> own = slice.before[slice.tensor->storage.weight()];
    other_start(slice).clear();
    if (std::memcmp(own.data(), fp32_start_.of(slice).data(), own.size_bytes()) != 0)
      other_start(slice).assign(own.begin(), own.end());
  }

  void compare_updates(const StepSlice& slice, bool finds_worst) {
    const Slot weight = slice.tensor->storage.weight();
    const std::span<const float> fp32_start = fp32_start_.of(slice);
    const std::span<const float> other = other_start(slice);
    const WeightPaths weights{other.empty() ? fp32_start : other, slice.after[weight], fp32_start,
                              run_.state(slice, weight)};
    UpdateSquares squares;
    if (!finds_worst) squares = sum_finite_updates(weights);
    if (finds_worst || !std::isfinite(squares.error))
      std::tie(squares, worst_[slice.index]) = sum_any_updates(weights);
    Sums& sums = sums_[slice.index];
    sums.compared = squares.compared;
    sums.squared_error = squares.error;
    sums.squared_update = squares.update;
    sums.farthest = std::max(sums.farthest, squares.update);
  }

  Sums total() const {
    Sums own;
    for (const Sums& sums : sums_) own.add(sums);
    Sums all;
    for (const Sums& sums : layout_.from_each_rank("the drift", own)) all.add(sums);
    return all;
  }

  std::vector<Sums> by_tensor() const {
    struct OfTensor {
      size_t tensor = 0;
      Sums sums = {};
    };
    std::vector<OfTensor> own;
    for (size_t slice = 0; slice < sums_.size(); ++slice) {
      if (layout_.slices[slice].begin == 0) own.push_back({layout_.slices[slice].tensor});
      own.back().sums.add(sums_[slice]);
    }
    std::vector<Sums> tensors(layout_.tensors.size());
    for (const std::vector<OfTensor>& list :
         layout_.peers == nullptr ? std::vector<std::vector<OfTensor>>{own}
                                  : comm::gather_lists(*layout_.peers, "the tensors' drift", own)) {
      for (const OfTensor& part : list) tensors[part.tensor].add(part.sums);
    }
    return tensors;
  }

  CheckResult judge_errors(const Sums& all, const std::vector<Sums>& tensors) const {
    CheckResult result =
        judge("drift", all.update_error(), max_drift_, all.squared_update > 0 ? all.compared : 0);
    if (result.status == Status::fail) {
      result.reason = fmt::format("update error {:.3g} is over {} ({})", result.value, max_drift_,
                                  describe_causes(all.metrics()));
      result.failure = worst_failure(std::nullopt);
    } else if (const std::optional<size_t> index = tensor_far_over_limit(tensors)) {
      const Sums& sums = tensors[*index];
      result = judge("drift", sums.update_error(), max_drift_, all.compared);
      result.reason = fmt::format(
          "update error {:.3g} of {} is over {} times the limit of {}, although the whole model's "
          "is {:.3g} ({})",
          result.value, quote(layout_.tensors[*index].name), kTensorFactor, max_drift_,
          all.update_error(), describe_causes(sums.metrics()));
      result.failure = worst_failure(index);
    }
    return result;
  }

  // The worst such tensor. A few elements' updates can cancel by chance, which would make any error
  // look large. So the error is measured against the farthest that the tensor had moved, and at
  // least against the update of one average element of its group.
  std::optional<size_t> tensor_far_over_limit(const std::vector<Sums>& tensors) const {
    std::vector<Sums> groups(step_sizes_.size());
    for (size_t index = 0; index < tensors.size(); ++index) {
      if (!layout_.tensors[index].frozen) groups[layout_.tensors[index].group].add(tensors[index]);
    }
    std::optional<size_t> worst;
    for (size_t index = 0; index < tensors.size(); ++index) {
      const Sums& sums = tensors[index];
      if (layout_.tensors[index].frozen || sums.compared == 0) continue;
      const size_t group = layout_.tensors[index].group;
      const double average =
          groups[group].squared_update / static_cast<double>(groups[group].compared);
      // If a rule steps by its lr, one rounding can flip the sign of a first update of that size.
      const double error = std::sqrt(sums.squared_error) - 2 * step_sizes_[group];
      if (error > kTensorFactor * max_drift_ * std::sqrt(std::max(sums.farthest, average)) &&
          (!worst || sums.update_error() > tensors[*worst].update_error()))
        worst = index;
    }
    return worst;
  }

  // Takes the pass away from an error that is on its way to the limit.
  void judge_growth(CheckResult& result, Drift& drift, std::vector<std::string>& warnings) const {
    const double halfway = curve_[(curve_.size() - 1) / 2].second;
    if (result.value <= kStillRising * halfway) return;
    if (result.value * std::pow(result.value / halfway, kDoublingsAhead) <= max_drift_) {
      warnings.push_back(fmt::format(
          "drift is still rising, but at this rate a run {} times as long is within the limit",
          1 << kDoublingsAhead));
      return;
    }
    drift.next_steps = 4 * layout_.iterations;
    result.status = Status::skip;
    result.reason = fmt::format(
        "the update error is still rising towards the limit, from {:.2g} halfway to {:.2g} after "
        "{}; try --steps {}",
        halfway, result.value, counted(layout_.iterations, "step"), drift.next_steps);
  }

  // The element with the largest error, in one tensor or in all.
  std::optional<Failure> worst_failure(std::optional<size_t> only) const {
    double largest = -1;
    std::optional<Failure> own;
    for (size_t slice = 0; slice < worst_.size(); ++slice) {
      const subject::SliceRange& range = layout_.slices[slice];
      const WorstElement& worst = worst_[slice];
      if (only.value_or(range.tensor) != range.tensor || worst.error <= largest) continue;
      largest = worst.error;
      const subject::TensorRecord& tensor = layout_.tensors[range.tensor];
      const int64_t element =
          tensor.elements().logical(range.begin + static_cast<int64_t>(worst.offset));
      own = Failure{layout_.iterations,
                    0,
                    tensor.name,
                    element,
                    std::string(name_of(tensor.storage.weight())),
                    worst.expected,
                    worst.actual};
    }
    const std::vector<double> errors = layout_.from_each_rank("the worst drift", largest);
    const auto rank = static_cast<int>(std::ranges::max_element(errors) - errors.begin());
    if (own) own->rank = rank;
    return failure_of_rank(layout_, own, rank);
  }

  const RunLayout& layout_;
  const Fp32Run& run_;
  UnroundedStep& unrounded_;
  double max_drift_;
  subject::SliceValues fp32_start_;
  // The subject's first weights, by slice or in a streamed run by thread. Empty where they are the
  // FP32 run's.
  std::vector<std::vector<float>> other_starts_;
  std::vector<Sums> sums_;  // one per slice, like worst_
  std::vector<WorstElement> worst_;
  std::vector<std::pair<int64_t, double>> curve_;
  std::vector<double> step_sizes_;  // each group's largest lr, if its rule steps by about that
  bool sampling_ = false;
  int64_t applied_ = 0;
  int64_t horizon_ = 0;
};

}  // namespace

int64_t moment_horizon(double beta) {
  // The small term keeps 5 / (1 - 0.9999), a hair over 50,000 in binary, from rounding up.
  return static_cast<int64_t>(std::ceil(5 / (1 - beta) * (1 - 1e-10)));
}

int64_t drift_horizon(const Hyperparameters& values) {
  // A sum that never decays, as Adagrad's, never settles. It is followed as long as Adam's moments.
  const RuleSpec& rule = rule_of(values);
  double longest =
      rule.average(1) == nullptr && rule.average(2) == nullptr ? Hyperparameters{}.beta2 : 0;
  for (const SlotSpec& moment : rule.slots)
    longest = std::max(longest, rule.value_of(moment.beta, values));
  return moment_horizon(longest);
}

std::string short_run_reason(int64_t steps, int64_t updates, int64_t horizon) {
  return fmt::format(
      "the run made {} of the {} that lossy state needs to settle; give --steps auto, or {} or "
      "more",
      counted(updates, "update"), with_commas(horizon), horizon + steps - updates);
}

void add_drift_check(CheckSet& set) {
  // --low-memory leaves out the FP32 run, so the runner judges drift on a probe alone.
  if (set.inputs.facts.is_low_memory) return;
  set.add<DriftCheck>(set.layout, set.fp32_run(), set.unrounded, set.selection.max_drift);
}

}  // namespace optbench::verify
