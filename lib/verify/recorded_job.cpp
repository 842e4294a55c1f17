#include "lib/verify/recorded_job.h"

#include <fmt/format.h>

#include "lib/core/text.h"
#include "lib/verify/checks/trace/job_checks.h"

namespace optbench::verify {
namespace {

// Counts how much of the model the trace's last step holds.
class CoverageCount final : public JobCheck {
 public:
  using JobCheck::JobCheck;

  void begin_step(const StepHeader& header) override {
    if (header.iteration != source_.layout().iterations) return;
    for (const subject::TensorRecord& tensor : source_.layout().tensors) {
      Held& held = tensors_[tensor.name];
      held.length = element_count(tensor.extent->shape());
      held.shards.emplace(tensor.extent->origin(), tensor.length > 0 ? tensor.logical(0) : -1,
                          tensor.length);
    }
  }

  void conclude(Findings& findings) const override {
    Coverage& coverage = findings.coverage.emplace(Coverage{std::ssize(tensors_)});
    for (const auto& entry : tensors_) {
      int64_t saved = 0;
      for (const auto& shard : entry.second.shards) saved += std::get<2>(shard);
      coverage.elements += entry.second.length;
      coverage.saved += std::min(saved, entry.second.length);
    }
  }

 private:
  struct Held {
    int64_t length = 0;
    std::set<std::tuple<Shape, int64_t, int64_t>> shards;  // each distinct offset, start and length
  };

  std::map<std::string, Held> tensors_;
};

// No one formula gives two updates in a row, so a fit would name settings that the job never had.
void explain_double_update(const subject::Trace& trace, CheckResult* step) {
  if (step == nullptr || !step->failure) return;
  const auto file = trace.open(step->failure->step, step->failure->rank);
  const std::optional<size_t> index = file->find(step->failure->tensor);
  if (index && file->saved[*index].whole.is_listed_twice)
    step->cause = step->failure->tensor +
                  " is listed more than once in the optimizer's groups, and updated each time";
}

void describe_scope(const subject::Trace& trace, Findings& findings) {
  findings.checked.emplace_back("finite state");
  findings.checked.emplace_back("progress");
  if (findings.find("replicas") == nullptr)
    findings.add(
        {"replicas", trace.world_size == 1 ? "one rank" : "no two ranks hold the same values"});
  if (trace.history().launches().empty()) {
    findings.add({"the steps between those recorded", "the trace has no log"});
  } else {
    findings.checked.emplace_back("the log of the steps between those recorded");
  }
  if (const std::string missing = trace.ranks_cut_off(); !missing.empty())
    findings.add({"a last step as a whole", missing + ", as when the job is killed"});
  for (const auto& [what, why] : trace.left_out) findings.add({what, why});
}

}  // namespace

RecordedJob::RecordedJob(subject::Trace recorded, ThreadPool& pool, const TraceOptions& options)
    : trace(std::move(recorded)), source(trace, pool), faults(options.allowances) {
  trace.is_unshared = [allowed = options.allowances](const std::string& name) {
    return allowed.covers(Allowable::unshared, name);
  };
  for (const std::string& name : check_names()) selection.names.insert(name);
  if (!options.with_reference) selection.names.erase("reference");
}

void add_coverage_count(CheckSet& set) { set.add_for_job<CoverageCount>(); }

void RecordedJob::conclude(Findings& findings) {
  explain_double_update(trace, findings.find("step"));
  judge_restarts(trace, source.pool(), faults, findings);
  judge_log(trace, faults, findings);
  faults.add_to(findings);
  describe_scope(trace, findings);
  for (const std::string& warning : trace.warnings) {
    findings.warnings.push_back(warning);
    if (const auto item = unchecked_in_stored(warning)) findings.unchecked.push_back(*item);
  }
}

}  // namespace optbench::verify
