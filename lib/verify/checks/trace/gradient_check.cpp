#include "lib/verify/checks/trace/job_checks.h"

#include <fmt/format.h>

#include <cmath>
#include <numeric>
#include <set>

#include "lib/core/text.h"
#include "lib/verify/bounds/step_bound.h"
#include "lib/verify/gradient/gradient_causes.h"
#include "lib/verify/gradient/gradient_scale.h"
#include "lib/verify/gradient/step_gradient.h"

namespace optbench::verify {
namespace {

// A job may drop a batch now and then. One that does so at this many recorded steps in a row at its
// end, or at half of them, drops some at every step.
constexpr size_t kStepsThatShowAHabit = 3;

std::string first_passes(int64_t count, int64_t passes) {
  std::vector<int64_t> numbers(static_cast<size_t>(count));
  std::iota(numbers.begin(), numbers.end(), 0);
  return passes_in_words(numbers, passes);
}

class GradientCheck final : public JobCheck {
 public:
  explicit GradientCheck(RecordedJob& job) : JobCheck(job), job_(job) {}

  void end_step(const StepHeader& header) override {
    const subject::TraceFile& file = *source_.file();
    job_.ledgers.add(file);
    ++ranks_;
    if (!source_.ends_iteration()) return;
    const bool is_whole = std::exchange(ranks_, 0) == job_.ledgers.now.files().size() &&
                          source_.trace().is_whole_at(header.iteration);
    if (is_whole && !header.skipped) judge_step(file, job_.ledgers.now);
  }

  void end_run() override {
    // A fault that is allowed must hide neither another one, nor the check of the multiple.
    std::erase_if(found_, [&](const JobFault& fault) {
      return fault.kind && faults_.excuses(*fault.kind, fault.place.tensor);
    });
    // A cause may need the step before, which is not always recorded. So faults with no known
    // cause are left out where another step gives one.
    const bool has_cause = std::ranges::any_of(
        found_, [](const JobFault& fault) { return fault.cause != kNoKnownCause; });
    for (const JobFault& fault : found_) {
      if (!has_cause || fault.cause != kNoKnownCause) faults_.add(fault);
    }
  }

  void conclude(Findings& findings) const override {
    std::map<std::string, std::vector<std::string>> by_reason;
    for (const auto& [name, why] : unseen_) {
      if (!judged_.contains(name)) by_reason[why].push_back(name);
    }
    for (const auto& [why, names] : by_reason)
      findings.add(
          {judged_.empty() ? "gradients" : "the gradients of " + tensors_in_words(names), why});
    if (compared_ == 0) {
      if (by_reason.empty()) findings.add({"gradients", "the trace has no backward passes"});
      return;
    }
    findings.checks.push_back(judge("gradient", 0, 1, compared_));
    if (!shows_a_pass_)
      findings.add({"the loss of a single backward pass", "one is within the bound on their sum"});
    if (found_.empty()) findings.notes.insert(findings.notes.end(), notes_.begin(), notes_.end());
    judge_discards(findings);
    if (found_.empty()) judge_scales(scales_, job_.used_norms, faults_, findings);
  }

 private:
  struct Discard {
    int64_t step = 0;
    int64_t discarded = 0;
    int64_t passes = 0;
    bool is_loaded = false;
  };

  void judge_step(const subject::TraceFile& file, StepLedger& ledger) {
    const StepHeader& header = file.header;
    const bool follows_last = job_.ledgers.last_step + 1 == header.iteration && !file.is_loaded;
    StepGradient step = judge_step_gradient(header.iteration, ledger,
                                            follows_last ? &job_.ledgers.last : nullptr, faults_);
    compared_ += step.compared;
    unseen_.merge(step.unseen);
    judged_.insert(step.judged.begin(), step.judged.end());
    found_.insert(found_.end(), step.faults.begin(), step.faults.end());
    if (step.compared == 0) return;
    shows_a_pass_ = shows_a_pass_ || !step.may_hide_a_pass;
    discards_.push_back({header.iteration, step.discarded, ledger.passes(), file.is_loaded});
    if (step.handed_over > 0 && !std::exchange(has_handover_, true))
      notes_.push_back(first_passes(step.handed_over, ledger.passes()) +
                       " cleared, beside another optimizer's step");
    if (step.leaked > 0)
      found_.push_back({"gradient", Allowable::gradient_edits,
                        "the gradient holds another optimizer's backward pass",
                        first_passes(step.leaked, ledger.passes()) +
                            " from before another optimizer's step, and never cleared, as when a "
                            "GAN's critic lacks a zero_grad",
                        failure_of_step(header, "the passes in the gradient",
                                        static_cast<double>(step.passes - step.leaked),
                                        static_cast<double>(step.passes))});
    if (step.clamp && !std::exchange(has_clamp_, true))
      notes_.push_back(fmt::format("the gradient's elements are clamped to {:g}", *step.clamp));
    if (step.is_rounded && !std::exchange(is_rounded_, true))
      notes_.emplace_back("the gradient is only as precise as a sum in 16 bits");
    const subject::LedgerFile& own = ledger.files().rbegin()->second;
    if (own.max_value) judge_clamp(header, own, *own.max_value);
    if (!step.multiples.is_known()) return;
    StepScale& scale =
        scales_.emplace_back(StepScale{header.iteration, step.multiples.times(header.grad_scale),
                                       step.ranks, step.passes, own.loss_scale});
    for (size_t pass = own.loss_factors.size() -
                       std::min(own.loss_factors.size(), static_cast<size_t>(step.passes));
         pass < own.loss_factors.size(); ++pass) {
      if (const std::optional<double>& factor = own.loss_factors[pass])
        scale.loss_factors.push_back(*factor);
    }
    scale.promised = own.factor;
    scale.next_loss_scale = own.next_loss_scale;
    scale.max_norm = file.asked_by.empty() ? 0 : header.max_norm;
    scale.reported_norm = header.report.grad_norm;
  }

  void judge_clamp(const StepHeader& header, const subject::LedgerFile& ledger,
                   const subject::AskedSetting& limit) {
    for (const auto& [name, entry] : ledger.tensors) {
      for (const double value : entry.grad) {
        const double size = std::fabs(value) * header.grad_scale;
        if (!(size > limit.value * (1 + unit_roundoff(DType::bf16)))) continue;
        return faults_.add(
            {"gradient",
             Allowable::clipping,
             "the gradient is not clipped",
             fmt::format("{} limits each element to {:g}", limit.name, limit.value),
             {header.iteration, header.rank, "", 0, "an element of " + name, limit.value, size}});
      }
    }
  }

  void judge_discards(Findings& findings) const {
    const auto drops = [](const Discard& step) { return step.discarded > 0; };
    // Before a launch's first step, passes may be a dry run.
    const auto first = std::ranges::find_if(
        discards_, [&](const Discard& step) { return drops(step) && !step.is_loaded; });
    if (first == discards_.end()) return;
    const auto count = static_cast<size_t>(std::ranges::count_if(discards_, drops));
    // Of a running job only the latest steps are seen, which show a habit only if all of them do.
    if (source_.trace().is_growing && count < std::max(discards_.size(), kStepsThatShowAHabit))
      return;
    const auto at_end = static_cast<size_t>(
        std::find_if_not(discards_.rbegin(), discards_.rend(), drops) - discards_.rbegin());
    const std::string words = first_passes(first->discarded, first->passes) + " missing";
    // A batch that is dropped adds passes to a step. One that is lost leaves the step fewer.
    const auto some_whole_step_has = [&](int64_t passes) {
      return std::ranges::any_of(
          discards_, [&](const Discard& step) { return !drops(step) && step.passes == passes; });
    };
    const int64_t kept = first->passes - first->discarded;
    const bool is_short =
        kept > 0 && some_whole_step_has(first->passes) && !some_whole_step_has(kept);
    if (!is_short && (count < 2 || 2 * count < discards_.size()) && at_end < kStepsThatShowAHabit) {
      findings.notes.push_back(fmt::format(
          "at step {}, {}, as when a batch is dropped; likewise at {} of {}", first->step, words,
          count - 1, counted(std::ssize(discards_) - 1, "other recorded step")));
      return;
    }
    const bool is_all = kept == 0;
    faults_.add(
        {"gradient",
         is_all ? Allowable::zero_gradients : Allowable::discarded_passes,
         kNotTheSum,
         words + (is_all ? ", as when zero_grad comes just before the step, or the optimizer "
                           "holds other tensors than the model"
                         : ", as when zero_grad comes between two passes"),
         {first->step, 0, "", 0, "the passes in the gradient", static_cast<double>(first->passes),
          static_cast<double>(kept)}});
  }

  RecordedJob& job_;
  size_t ranks_ = 0;  // whose files of the current step have been seen
  int64_t compared_ = 0;
  std::vector<JobFault> found_;
  std::vector<Discard> discards_;  // of each step that was judged
  std::vector<StepScale> scales_;
  std::map<std::string, std::string> unseen_;
  std::set<std::string> judged_;
  std::vector<std::string> notes_;
  bool has_handover_ = false;
  bool has_clamp_ = false;
  bool is_rounded_ = false;
  bool shows_a_pass_ = false;
};

}  // namespace

void add_gradient_check(CheckSet& set) { set.add_for_job<GradientCheck>(); }

}  // namespace optbench::verify
