#include "lib/verify/checks/trace/job_checks.h"

#include <fmt/format.h>

#include <cmath>
#include <set>

#include "lib/core/text.h"

namespace optbench::verify {
namespace {

using subject::TraceFile;
using subject::UnmovedTensor;

// One batch may rightly have no gradient, as under a hinge loss or with equal rewards. This many
// recorded steps in a row have stalled; and so have half as many that span a third of the job.
constexpr int64_t kZeroStepsThatStall = 16;
// Under noise, the first moments' squares sum to (1 - beta1) / (1 + beta1) of the second moments,
// and each zero gradient takes beta1^2 of that. At beta1 = 0.9, this is left after 50 of them.
constexpr double kDecayedMoments = 1e-6;
constexpr double kLeastBeta1ThatRemembers = 0.8;
// A warm-up may start at an lr of 0, and a model may get its masters' values a step late.
constexpr int64_t kUpdatesThatMove = 2;
// An unknown rule may spend its first steps on its state: schedule-free RAdam takes four.
constexpr int64_t kUpdatesThatMoveUnderAnyRule = 16;

struct Squares {
  double grad = 0;
  double first = 0;
  double second = 0;
};

// Of one iteration, over its ranks.
struct Gradient {
  double squares = 0;
  double unclipped_squares = 0;
  bool is_whole = true;  // every element is in the sum
  bool exists = false;
  bool is_guarded = false;  // its trainer looks for overflows, so a skip needs one
  bool has_overflowed = false;
  double first_moments = 0;  // squared
  double second_moments = 0;
};

struct TensorHistory {
  bool has_had_gradient = false;
  bool is_trainable = true;
  bool is_narrow = false;
  bool has_known_rule = true;
  double largest_lr = 0;
};

class StallCheck final : public JobCheck {
 public:
  using JobCheck::JobCheck;

  void begin_step(const StepHeader& /*header*/) override {
    slices_.assign(source_.layout().slices.size(), {});
  }

  void observe(const StepHeader& header, const StepSlice& slice) override {
    Squares& sums = slices_[slice.index];
    for (const double value : slice.grad) sums.grad += value * value;
    const Storage& storage = slice.tensor->storage;
    const std::optional<Slot> first = storage.average(1);
    const std::optional<Slot> second = storage.average(2);
    if (sums.grad != 0 || !first || !second ||
        header.groups[slice.tensor->group][storage.rule().average(1)->beta] <
            kLeastBeta1ThatRemembers)
      return;
    for (const double value : slice.after[*first]) sums.first += value * value;
    for (const double value : slice.after[*second]) sums.second += value;
  }

  void end_step(const StepHeader& header) override {
    const TraceFile& file = *source_.file();
    for (const Squares& sums : slices_) {
      gradient_.squares += sums.grad;
      gradient_.first_moments += sums.first;
      gradient_.second_moments += sums.second;
    }
    for (size_t index = 0; index < file.tensors.size(); ++index) see_tensor(file, index);
    gradient_.is_guarded = gradient_.is_guarded || file.guards_overflow || file.launch > 0;
    gradient_.has_overflowed = gradient_.has_overflowed || file.has_overflowed ||
                               !std::isfinite(header.report.grad_norm.value_or(0));
    see_unmoved(file, header.iteration - 1);
    if (!source_.ends_iteration()) return;
    const Gradient gradient = std::exchange(gradient_, {});
    if (!gradient.is_whole || !source_.trace().is_whole_at(header.iteration)) return;
    if (header.skipped) return judge_skip(header, gradient);
    ++applied_;
    zero_steps_ = gradient.squares == 0 ? zero_steps_ + 1 : 0;
    if (zero_steps_ == 1) first_zero_ = header.iteration;
    last_ = gradient;
    last_step_ = header.iteration;
  }

  void end_run() override {
    if (source_.trace().is_growing) return;
    for (const subject::JobEvent& state : source_.trace().history().states) {
      for (const auto& entry : state.files)
        see_unmoved(*source_.trace().open(state, entry.first), state.step);
    }
    for (const auto& [key, look] : looks_) {
      for (const auto& [name, unmoved] : look.tensors) {
        if (unmoved.updates >= kUpdatesThatMove)
          judge_unmoved(name, unmoved, look.step, key.second);
      }
    }
    if (has_stalled()) blame_zero_gradients();
  }

  void conclude(Findings& findings) const override {
    std::vector<std::string> idle;
    for (const auto& [name, history] : tensors_) {
      if (!history.has_had_gradient && history.is_trainable) idle.push_back(name);
    }
    if (!idle.empty() && idle.size() < tensors_.size())
      findings.notes.push_back(tensors_in_words(idle) + " got no gradient at any recorded step");
    if (!below_spacing_.empty())
      findings.notes.push_back(tensors_in_words({below_spacing_.begin(), below_spacing_.end()}) +
                               " never changed: the updates are below half the spacing of fp32");
    if (zero_steps_ > 0 && !has_stalled())
      findings.notes.push_back(
          fmt::format("every gradient is zero at the recorded steps from {} on", first_zero_));
  }

 private:
  // The last word on which tensors are unmoved, in one launch and on one rank.
  struct Look {
    int64_t step = -1;
    std::map<std::string, UnmovedTensor> tensors;
  };

  void see_tensor(const TraceFile& file, size_t index) {
    const subject::TensorRecord& tensor = file.tensors[index];
    const subject::TraceTensor& saved = file.saved[index];
    TensorHistory& history = tensors_[tensor.name];
    history.is_trainable = saved.whole.is_trainable;
    if (tensor.frozen) return;
    history.has_had_gradient = gradient_.exists = true;
    history.is_narrow = !tensor.storage.format(tensor.storage.accumulator()).lossless();
    history.has_known_rule = tensor.storage.has_known_rule();
    history.largest_lr = std::max(history.largest_lr, file.header.groups[tensor.group].lr);
    const std::optional<double> whole =
        saved.clipped_sumsq ? saved.clipped_sumsq : saved.grad_sumsq;
    gradient_.squares += whole.value_or(0);
    gradient_.unclipped_squares += saved.grad_sumsq.value_or(0);
    gradient_.is_whole = gradient_.is_whole && (whole || tensor.extent->holds_whole_shard());
  }

  void see_unmoved(const TraceFile& file, int64_t ended) {
    Look& look = looks_[{file.launch, file.header.rank}];
    if (ended > look.step) look = {ended, file.unmoved};
  }

  void judge_unmoved(const std::string& name, const UnmovedTensor& unmoved, int64_t step,
                     int rank) {
    std::string why = "no optimizer holds it, or a master of it";
    if (unmoved.holder == UnmovedTensor::Holder::master) {
      why = "the optimizer updates a master of it, which is never copied to the model";
    } else if (unmoved.holder == UnmovedTensor::Holder::optimizer) {
      const TensorHistory& history = tensors_[name];
      if (!history.has_had_gradient || (history.largest_lr == 0 && lr_rises_after(step))) return;
      if (!history.has_known_rule && unmoved.updates < kUpdatesThatMoveUnderAnyRule) return;
      // `step` has held this tensor to its bound, so an update that fp32 cannot show is no fault.
      if (history.largest_lr > 0 && !history.is_narrow && history.has_known_rule) {
        below_spacing_.insert(name);
        return;
      }
      // Whoever accepts the loss of most updates accepts that of all of one tensor's.
      if (history.largest_lr > 0 && faults_.excuses(Allowable::lost_updates, name)) return;
      why = history.largest_lr == 0
                ? "its lr is 0"
                : "it has 16 bits and no master, and each update is below half its spacing";
      if (history.largest_lr > 0 && !history.is_narrow) why = "its optimizer leaves it as it is";
    }
    faults_.add({"movement",
                 Allowable::untrained,
                 "a tensor is not trained",
                 fmt::format("{} gets gradients and has not changed in {}: {}", name,
                             counted(unmoved.updates, "update"), why),
                 {step, rank, name, kWholeTensor, "changes", 1, 0}});
  }

  // Whether a group whose lr is 0 at that step gets another later, when no step is recorded.
  bool lr_rises_after(int64_t step) const {
    const subject::Launch* launch = source_.trace().history().launch_at(step);
    std::vector<double> lrs;
    for (size_t index = 0; launch != nullptr && index < launch->steps.size(); ++index) {
      const subject::LoggedStep& logged = launch->steps[index];
      if (logged.step <= step) lrs = logged.lr;
      for (size_t group = 0; group < std::min(lrs.size(), logged.lr.size()); ++group) {
        if (lrs[group] == 0 && logged.lr[group] > 0) return true;
      }
    }
    return false;
  }

  void judge_skip(const StepHeader& header, const Gradient& gradient) {
    // A trainer that sums the squares in fp32 sees an overflow where they pass its range.
    const bool is_finite =
        gradient.squares + gradient.unclipped_squares < traits(DType::fp32).max / 2;
    if (!gradient.exists || !gradient.is_guarded || gradient.has_overflowed || !is_finite) return;
    faults_.add(
        {"movement", Allowable::skips, "a finite step is skipped",
         fmt::format("step {} is skipped although its gradient is finite", header.iteration),
         failure_of_step(header, "skipped", 0, 1)});
  }

  bool has_stalled() const {
    const bool have_decayed = last_.first_moments < kDecayedMoments * last_.second_moments;
    const bool spans_a_third =
        3 * (last_step_ - first_zero_) >= last_step_ - source_.trace().first_step();
    return zero_steps_ >= kZeroStepsThatStall / (spans_a_third ? 2 : 1) ||
           (zero_steps_ >= 2 && (zero_steps_ == applied_ || have_decayed));
  }

  void blame_zero_gradients() {
    faults_.add({"movement",
                 Allowable::zero_gradients,
                 "the job stopped training",
                 fmt::format("{} at the recorded steps from {} on, as when zero_grad comes between "
                             "the backward pass and the step, or the optimizer holds other tensors "
                             "than the model",
                             last_.exists ? "every gradient is zero" : "no tensor has a gradient",
                             first_zero_),
                 {first_zero_, 0, "", 0, "gradients that are not zero", 1, 0}});
  }

  std::vector<Squares> slices_;
  Gradient gradient_;  // of the current iteration
  Gradient last_;      // of the last one that was applied
  int64_t last_step_ = 0;
  int64_t applied_ = 0;
  int64_t zero_steps_ = 0;  // in a row, up to that one
  int64_t first_zero_ = 0;
  std::map<std::string, TensorHistory> tensors_;
  std::map<std::pair<int64_t, int>, Look> looks_;
  std::set<std::string> below_spacing_;
};

}  // namespace

void add_stall_check(CheckSet& set) { set.add_for_job<StallCheck>(); }

}  // namespace optbench::verify
