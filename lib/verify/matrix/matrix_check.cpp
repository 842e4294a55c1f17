#include "lib/verify/matrix/matrix_check.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <bit>

#include "lib/core/text.h"
#include "lib/verify/matrix/matrix_verdict.h"

namespace optbench::verify {
namespace {

// A test takes some 40 floating-point operations for each unit of this, the product of a matrix's
// elements and its shorter side. Up to kCheap, it takes a few milliseconds.
constexpr int64_t kCheap = int64_t{1} << 22;
constexpr int64_t kFirstStepsJudged = 3;

bool is_cheap(const MatrixLayout& layout) {
  const int64_t elements = layout.count * layout.rows * layout.columns;
  return elements <= kCheap && elements * std::min(layout.rows, layout.columns) <= kCheap;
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
      tensors_[tensor.name] = {variant_in_words(update.values), kind_of(update), update.shape};
      if (job_ == nullptr && tensor.length == element_count(update.shape))
        whole.push_back({.iteration = header.iteration, .tensor = tensor, .update = update});
    }
    // A live run has every step, and most of them would show nothing new.
    const int64_t step = header.step;
    const bool is_early = step <= kFirstStepsJudged;
    if (has_reference_ && !is_early) whole.clear();
    chosen_ = choose(whole, !has_reference_ && (is_early || std::has_single_bit(uint64_t(step))));
  }

  void observe(const StepHeader& header, const StepSlice& slice) override {
    if (chosen_.contains(slice.tensor->name)) verdict_.judge(matrix_step_of(header, slice));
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
      result->reason = fmt::format("{}, in {} of {}", all.reason, all.wrong,
                                   counted(all.judged, "whole tensor"));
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
  };

  // Every cheap one; and of each other kind, if those are wanted, the one that has waited longest.
  std::set<std::string> choose(const std::vector<MatrixStep>& whole, bool takes_costly) {
    std::map<std::string, std::string> costly;
    std::set<std::string> names;
    for (const MatrixStep& step : whole) {
      const std::string& name = step.tensor.name;
      if (is_cheap(step.update.matrices)) {
        names.insert(name);
      } else if (takes_costly) {
        std::string& taken = costly.emplace(kind_of(step.update), name).first->second;
        if (turns_[name] < turns_[taken]) taken = name;
      }
    }
    for (const auto& entry : costly) names.insert(entry.second);
    for (const std::string& name : names) ++turns_[name];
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
    if (!has_verdict || unseen.empty()) return;
    std::set<std::string> shapes;
    for (const std::string& name : unseen) {
      const Tensor& tensor = tensors_.at(name);
      if (!judged_kinds.contains(tensor.kind)) shapes.insert(to_text(tensor.shape));
    }
    findings.add(
        {"Muon's update of " + tensors_in_words(unseen), "only their momentum was judged"});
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
  std::set<std::string> chosen_;           // in the current step of a live run
};

}  // namespace

void add_matrix_check(CheckSet& set) { set.add<MatrixCheck>(set); }

}  // namespace optbench::verify
