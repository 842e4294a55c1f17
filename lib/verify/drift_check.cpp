#include "lib/verify/drift_check.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <limits>

#include "lib/core/text.h"
#include "lib/verify/drift_causes.h"
#include "lib/verify/mismatches.h"

namespace optbench::verify {
namespace {

constexpr int64_t kSampledSteps = 20;
// An error that grew by more than this over the second half of the run has not settled.
constexpr double kStillRising = 1.25;

struct Sums {
  int64_t compared = 0;
  double squared_error = 0;
  double squared_update = 0;
  PerSlot<StateSums> states;
  StateSums grad;

  void add(const Sums& other) {
    compared += other.compared;
    squared_error += other.squared_error;
    squared_update += other.squared_update;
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
      result.causes.emplace_back(name_of(slot),
                                 states[slot].causes(slot != Slot::param && slot != Slot::master));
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

class DriftCheck final : public Check {
 public:
  DriftCheck(const RunLayout& layout, const Fp32Run& run, double max_drift)
      : layout_(layout),
        run_(run),
        max_drift_(max_drift),
        start_(layout.elements),
        fp32_start_(layout.elements),
        sums_(layout.slices.size()),
        worst_(layout.slices.size()),
        unrounded_(layout.threads) {}

  void begin_step(const StepHeader& header) override {
    // Evenly spaced, and always the last.
    const auto mark = [&](int64_t iteration) {
      return iteration * kSampledSteps / layout_.iterations;
    };
    sampling_ = mark(header.iteration) > mark(header.iteration - 1);
    if (!header.skipped) applied_ = header.step;
    for (const Hyperparameters& group : header.groups)
      horizon_ = std::max(horizon_, drift_horizon(group));
  }

  void observe(const StepHeader& header, const StepSlice& slice) override {
    const Slot weight = slice.tensor->storage.weight();
    if (header.iteration == 1) {
      std::copy(slice.before[weight].begin(), slice.before[weight].end(),
                part(start_, slice).begin());
      std::copy(slice.initial_weights.begin(), slice.initial_weights.end(),
                part(fp32_start_, slice).begin());
    }
    Sums& sums = sums_[slice.index];
    if (sampling_) {
      compare_updates(slice, weight);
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
    reference::StoredState& unrounded = unrounded_[slice.thread];
    unrounded.assign(slice.tensor->storage, slice.before);
    unrounded.advance(update_of(header, slice), slice.grad);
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
    const Drift drift{all.metrics(), by_tensor(), curve_};
    CheckResult result = judge("drift", drift.overall.update_error, max_drift_,
                               all.squared_update > 0 ? all.compared : 0);
    if (result.status == Status::fail) {
      result.reason = fmt::format("update error {:.3g} is over {} ({})", result.value, max_drift_,
                                  describe_causes(drift.overall));
      result.failure = worst_failure();
    }
    if (result.status == Status::pass) warn(findings.warnings);
    findings.checks.push_back(result);
    findings.drift = drift;
  }

 private:
  static std::span<float> part(const FloatArray& array, const StepSlice& slice) {
    return array.span(slice.flat_begin(), slice.range.length);
  }

  // Each run's update is taken from its own start: a lossy master begins a rounding away.
  void compare_updates(const StepSlice& slice, Slot weight) {
    const std::span<const float> start = part(start_, slice);
    const std::span<const float> fp32_start = part(fp32_start_, slice);
    const std::span<const float> now = slice.after[weight];
    const std::span<const float> fp32_now = run_.state(slice, weight);
    Sums& sums = sums_[slice.index];
    sums.compared = 0;
    sums.squared_error = sums.squared_update = 0;
    WorstElement worst;
    for (size_t i = 0; i < now.size(); ++i) {
      if (!std::isfinite(now[i]) && !std::isfinite(fp32_now[i])) continue;
      const double update = static_cast<double>(fp32_now[i]) - fp32_start[i];
      double error = std::fabs(static_cast<double>(now[i]) - start[i] - update);
      if (std::isnan(error)) error = std::numeric_limits<double>::infinity();
      ++sums.compared;
      sums.squared_error += error * error;
      if (std::isfinite(update)) sums.squared_update += update * update;
      if (error > worst.error) worst = {error, i, fp32_now[i], now[i]};
    }
    worst_[slice.index] = worst;
  }

  Sums total() const {
    Sums own;
    for (const Sums& sums : sums_) own.add(sums);
    Sums all;
    for (const Sums& sums : layout_.from_each_rank("the drift", own)) all.add(sums);
    return all;
  }

  std::vector<std::pair<std::string, DriftMetrics>> by_tensor() const {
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
    std::vector<std::pair<std::string, DriftMetrics>> result;
    for (size_t index = 0; index < tensors.size(); ++index) {
      if (tensors[index].compared > 0)
        result.emplace_back(layout_.tensors[index].name, tensors[index].metrics());
    }
    return result;
  }

  std::optional<Failure> worst_failure() const {
    const auto worst =
        std::max_element(worst_.begin(), worst_.end(),
                         [](const auto& a, const auto& b) { return a.error < b.error; });
    const std::vector<double> errors =
        layout_.from_each_rank("the worst drift", worst_.empty() ? -1 : worst->error);
    const auto rank =
        static_cast<int>(std::max_element(errors.begin(), errors.end()) - errors.begin());
    if (worst_.empty()) return failure_of_rank(layout_, std::nullopt, rank);
    const subject::SliceRange& range = layout_.slices[static_cast<size_t>(worst - worst_.begin())];
    const subject::TensorRecord& tensor = layout_.tensors[range.tensor];
    return failure_of_rank(
        layout_,
        Failure{layout_.iterations, rank, tensor.name,
                tensor.elements().logical(range.begin + static_cast<int64_t>(worst->offset)),
                std::string(name_of(tensor.storage.weight())), worst->expected, worst->actual,
                std::nullopt},
        rank);
  }

  void warn(std::vector<std::string>& warnings) const {
    if (!layout_.any_storage([](const Storage& storage) { return !storage.lossless_state(); }))
      return;
    if (applied_ < horizon_) {
      warnings.push_back(
          fmt::format("drift may be understated: {} of the {} that it needs to settle",
                      counted(applied_, "step"), with_commas(horizon_)));
    } else if (curve_.back().second > kStillRising * curve_[(curve_.size() - 1) / 2].second) {
      warnings.emplace_back("drift is still rising: a longer run may fail");
    }
  }

  const RunLayout& layout_;
  const Fp32Run& run_;
  double max_drift_;
  FloatArray start_;
  FloatArray fp32_start_;
  std::vector<Sums> sums_;  // one per slice, like worst_
  std::vector<WorstElement> worst_;
  std::vector<reference::StoredState> unrounded_;  // one per thread
  std::vector<std::pair<int64_t, double>> curve_;
  bool sampling_ = false;
  int64_t applied_ = 0;
  int64_t horizon_ = 0;
};

}  // namespace

int64_t drift_horizon(const Hyperparameters& values) {
  const double beta = values.algorithm == Algorithm::sgd ? values.momentum : values.beta2;
  // The small term keeps 5 / (1 - 0.9999), a hair over 50,000 in binary, from rounding up.
  return static_cast<int64_t>(std::ceil(5 / (1 - beta) * (1 - 1e-10)));
}

std::unique_ptr<Check> make_drift_check(const RunLayout& layout, const Fp32Run& run,
                                        double max_drift) {
  return std::make_unique<DriftCheck>(layout, run, max_drift);
}

}  // namespace optbench::verify
