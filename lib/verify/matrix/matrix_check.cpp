#include "lib/verify/matrix/matrix_check.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <bit>

#include "lib/core/text.h"
#include "lib/verify/matrix/matrix_verdict.h"
#include "lib/verify/matrix/sample_test.h"

namespace optbench::verify {
namespace {

// A test takes some 40 floating-point operations for each unit of work_of. A tensor of up to kCheap
// takes a few milliseconds, and is tested at every step. The others share a step's budget, which is
// larger on a thorough step.
constexpr double kCheap = 0x1p22;
constexpr double kUsualBudget = 0x1p24;
constexpr double kThoroughBudget = 0x1p28;
constexpr int64_t kFirstStepsJudged = 3;

double work_of(const MatrixLayout& layout) {
  return static_cast<double>(layout.count * layout.rows * layout.columns) *
         static_cast<double>(std::min(layout.rows, layout.columns));
}

// Tensors of one kind are likely to go through the same code, with the same sizes.
std::string kind_of(const reference::Update& update) {
  const MatrixLayout& layout = update.matrices;
  return fmt::format("{} {} {} {}", variant_in_words(update.values),
                     to_text({layout.count, layout.rows, layout.columns}), layout.column_blocks,
                     fmt::join(layout.row_kinds, " "));
}

class MatrixCheck final : public Check {
 public:
  explicit MatrixCheck(CheckSet& set)
      : layout_(set.layout),
        job_(set.inputs.job),
        has_reference_(layout_.promises.reference_bits && set.runs("reference")),
        verdict_(!has_reference_) {}

  void begin_step(const StepHeader& header) override {
    std::vector<MatrixStep> whole;
    for (size_t index = 0; index < layout_.tensors.size(); ++index) {
      const subject::TensorRecord& tensor = layout_.tensors[index];
      if (tensor.storage.rule().reach != Reach::matrix || !header.updates(index) ||
          tensor.length == 0)
        continue;
      const reference::Update update = header.update(tensor, index);
      Tensor& seen = tensors_[tensor.name];
      updates_ += seen.last_step == header.iteration ? 0 : 1;
      seen = {variant_in_words(update.values), kind_of(update), update.shape, header.iteration};
      if (job_ == nullptr && tensor.length == element_count(update.shape))
        whole.push_back({.iteration = header.iteration, .tensor = tensor, .update = update});
    }
    // A live run has every step, and most of them would show nothing new.
    const bool is_early = header.step <= kFirstStepsJudged;
    const bool is_thorough = is_early || std::has_single_bit(static_cast<uint64_t>(header.step)) ||
                             header.iteration == layout_.iterations;
    if (has_reference_ && !is_early) whole.clear();
    chosen_ = choose(whole, is_thorough);
  }

  void observe(const StepHeader& header, const StepSlice& slice) override {
    if (chosen_.contains(slice.tensor->name)) {
      verdict_.judge(matrix_step_of(header, slice));
      return;
    }
    if (has_reference_ || !is_updated(header, slice) ||
        slice.tensor->storage.rule().reach != Reach::matrix)
      return;
    if (const std::string_view fault = fault_in_sample(header, slice); !fault.empty())
      verdict_.add_fault({header.iteration, header.rank, slice.tensor->name, kWholeTensor,
                          "the sample test", 0, 1},
                         fault);
  }

  void end_step(const StepHeader& header) override {
    if (job_ == nullptr || tensors_.empty() || !job_->source.ends_iteration()) return;
    const RankFiles files(job_->trace, header.iteration);
    std::vector<MatrixStep> whole = files.whole_tensors();
    const std::set<std::string> names = choose(whole, true);
    std::erase_if(whole, [&](const MatrixStep& step) { return !names.contains(step.tensor.name); });
    std::vector<UpdateSizes> sizes(whole.size());
    job_->source.pool().for_each(whole.size(), [&](size_t index, size_t /*thread*/) {
      MatrixStep step = whole[index];
      files.read_values(step);
      sizes[index] = verdict_.judge(std::move(step));
    });
    for (size_t index = 0; index < whole.size(); ++index)
      job_->lost_updates.add(whole[index].tensor, header.iteration, sizes[index]);
  }

  void conclude(Findings& findings) const override {
    CheckResult* result = findings.find("step");
    if (result == nullptr) return;
    const MatrixVerdict::Summary all = summary_of_all_ranks();
    // A wrong momentum is the better clue, and makes a wrong update too.
    if (all.failure && !(result->failure && result->failure->step <= all.failure->step)) {
      *result = judge("step", all.worst, 1, result->compared + all.elements);
      result->failure = all.failure;
      result->reason = all.reason;
      result->cause = all.cause;
    } else if (all.judged > 0 && !result->has_failed()) {
      result->value = std::max(result->value, all.worst);
      result->compared += all.elements;
    }
    verdict_.add_warnings(findings);
    if (!has_reference_ && !result->has_failed()) describe_scope(findings);
  }

 private:
  struct Tensor {
    std::string variant;
    std::string kind;
    Shape shape;
    int64_t last_step = 0;
  };

  // Those that have waited longest go first. A thorough step has one of each kind at any cost.
  std::set<std::string> choose(std::vector<MatrixStep> whole, bool is_thorough) {
    std::ranges::stable_sort(whole, {},
                             [&](const MatrixStep& step) { return turns_[step.tensor.name]; });
    double budget = is_thorough ? kThoroughBudget : kUsualBudget;
    std::set<std::string> kinds;
    std::set<std::string> names;
    for (const MatrixStep& step : whole) {
      const double work = work_of(step.update.matrices);
      const bool is_new = kinds.insert(kind_of(step.update)).second;
      if (work > kCheap && (has_reference_ || (work > budget && !(is_thorough && is_new))))
        continue;
      budget -= work > kCheap ? work : 0;
      names.insert(step.tensor.name);
      ++turns_[step.tensor.name];
      last_judged_ = step.iteration;
    }
    return names;
  }

  // Collective.
  MatrixVerdict::Summary summary_of_all_ranks() const {
    MatrixVerdict::Summary all = verdict_.summary();
    if (layout_.peers == nullptr) return all;
    struct Counts {
      int64_t judged, wrong, elements;
      double worst;
    };
    const std::vector<Counts> ranks = layout_.from_each_rank(
        "the matrix check", Counts{all.judged, all.wrong, all.elements, all.worst});
    MatrixVerdict::Summary sum;
    for (const Counts& rank : ranks) {
      sum = {sum.judged + rank.judged, sum.wrong + rank.wrong, sum.elements + rank.elements,
             std::max(sum.worst, rank.worst)};
    }
    if (sum.wrong == 0) return sum;
    const auto first = static_cast<size_t>(
        std::ranges::find_if(ranks, [](const Counts& rank) { return rank.wrong > 0; }) -
        ranks.begin());
    sum.failure = failure_of_rank(layout_, all.failure, static_cast<int>(first));
    sum.reason = comm::gather_texts(*layout_.peers, "a reason", all.reason).at(first);
    sum.cause = comm::gather_texts(*layout_.peers, "a diagnosis", all.cause).at(first);
    return sum;
  }

  void describe_scope(Findings& findings) const {
    std::map<std::string, std::vector<std::string>> by_variant;
    std::set<std::string> judged_kinds;
    std::vector<std::string> unseen;
    for (const auto& [name, tensor] : tensors_) {
      by_variant[tensor.variant].push_back(name);
      if (const auto turns = turns_.find(name); turns != turns_.end() && turns->second > 0) {
        judged_kinds.insert(tensor.kind);
      } else {
        unseen.push_back(name);
      }
    }
    bool has_verdict = true;
    for (const auto& [variant, names] : by_variant) {
      if (verdict_.add_gaps(variant, names, findings)) {
        findings.checked.push_back("whole matrices of " + variant);
      } else {
        has_verdict = false;
        findings.no_verdict = findings.unchecked.back().warning;
      }
    }
    int64_t judged = 0;
    for (const auto& entry : turns_) judged += entry.second;
    if (!has_verdict || judged == updates_) return;
    findings.add({fmt::format("Muon's iteration in {} of {}", with_commas(updates_ - judged),
                              counted(updates_, "tensor update")),
                  fmt::format("there, only the momentum and gross faults in the weights were "
                              "judged; the last whole matrix is of step {}",
                              last_judged_)});
    std::set<std::string> shapes;
    for (const std::string& name : unseen) {
      const Tensor& tensor = tensors_.at(name);
      if (!judged_kinds.contains(tensor.kind)) shapes.insert(to_text(tensor.shape));
    }
    if (!shapes.empty())
      findings.add(not_checked(fmt::format("Muon at the shapes {}", fmt::join(shapes, ", ")),
                               job_ == nullptr ? "no rank holds all of such a tensor"
                                               : "none was recorded whole; see --matrix-elements"));
  }

  const RunLayout& layout_;
  RecordedJob* job_;
  // The reference check then holds every weight to its bits, and these tests only add a second
  // opinion on the reference itself.
  bool has_reference_;
  MatrixVerdict verdict_;
  std::map<std::string, Tensor> tensors_;  // all that have been updated
  std::map<std::string, int64_t> turns_;   // how often each has been chosen
  int64_t updates_ = 0;                    // tensors, counted once for each step that updates them
  int64_t last_judged_ = 0;
  std::set<std::string> chosen_;  // in the current step of a live run
};

}  // namespace

void add_matrix_check(CheckSet& set) { set.add<MatrixCheck>(set); }

}  // namespace optbench::verify
