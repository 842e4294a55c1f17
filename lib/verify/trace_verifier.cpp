#include "lib/verify/trace_verifier.h"

#include <fmt/format.h>

#include "lib/core/text.h"
#include "lib/verify/checks/trace/block_check.h"
#include "lib/verify/checks/trace/continuity_check.h"
#include "lib/verify/checks/trace/divergence_check.h"
#include "lib/verify/checks/trace/log_check.h"
#include "lib/verify/checks/trace/lost_update_check.h"
#include "lib/verify/checks/trace/restart_check.h"
#include "lib/verify/checks/trace/stall_check.h"
#include "lib/verify/checks/trace/trace_norm_check.h"
#include "lib/verify/checks/trace/trace_replicas_check.h"
#include "lib/verify/verifier.h"

namespace optbench::verify {
namespace {

class CoverageCount final : public Check {
 public:
  explicit CoverageCount(const RunLayout& layout) : layout_(layout) {}

  void begin_step(const StepHeader& header) override {
    if (header.iteration != layout_.iterations) return;
    for (const subject::TensorRecord& tensor : layout_.tensors) {
      Held& held = tensors_[tensor.name];
      held.length = element_count(tensor.extent->shape());
      held.shards.emplace(tensor.extent->offset(), tensor.length > 0 ? tensor.logical(0) : -1,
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

  const RunLayout& layout_;

  std::map<std::string, Held> tensors_;
};

// No one formula gives two updates in a row, so a fit would name settings that the job never had.
void explain_double_update(const subject::Trace& trace, Findings& findings) {
  for (CheckResult& check : findings.checks) {
    if (check.name != "step" || !check.failure) continue;
    const auto file = trace.open(check.failure->step, check.failure->rank);
    const std::optional<size_t> index = file->find(check.failure->tensor);
    if (index && file->saved[*index].whole.is_listed_twice)
      check.cause = check.failure->tensor +
                    " is listed more than once in the optimizer's groups, and updated each time";
  }
}

void describe_scope(const subject::Trace& trace, Findings& findings) {
  findings.checked.emplace_back("finite state");
  findings.checked.emplace_back("progress");
  findings.unchecked.push_back(
      fmt::format("gradients (the backward passes are not recorded{})",
                  trace.world_size > 1 ? ", so a sum over ranks looks like their average" : ""));
  const auto is_replicas = [](const CheckResult& check) { return check.name == "replicas"; };
  if (std::none_of(findings.checks.begin(), findings.checks.end(), is_replicas))
    findings.unchecked.emplace_back(trace.world_size == 1
                                        ? "replicas (one rank)"
                                        : "replicas (no two ranks hold the same values)");
  if (trace.history().launches().empty()) {
    findings.unchecked.emplace_back("the steps between those recorded (the trace has no log)");
  } else {
    findings.checked.emplace_back("the log of the steps between those recorded");
  }
  if (const int64_t others = trace.history().other_runs; others > 0)
    findings.unchecked.push_back(
        fmt::format("{} in the folder (only the last is judged)", counted(others, "earlier run")));
}

}  // namespace

Findings verify_trace(const subject::Trace& trace, ThreadPool& pool, const TraceOptions& options) {
  subject::TraceSource source(trace, pool);
  JobFaults faults(options.allowances);
  std::vector<std::unique_ptr<Check>> checks;
  for (const auto make : {&make_block_check, &make_trace_norm_check, &make_continuity_check,
                          &make_divergence_check, &make_stall_check, &make_lost_update_check})
    checks.push_back(make(source, faults));
  checks.push_back(make_trace_replicas_check(source));
  checks.push_back(std::make_unique<CoverageCount>(source.layout()));
  CheckSelection selection{{"step", "rounding"}};
  if (options.with_reference) selection.names.insert("reference");
  Findings findings = verify(source, selection, {}, std::move(checks));
  explain_double_update(trace, findings);
  judge_restarts(trace, pool, faults, findings);
  judge_log(trace, faults, findings);
  faults.add_to(findings);
  describe_scope(trace, findings);
  findings.warnings.insert(findings.warnings.end(), trace.warnings.begin(), trace.warnings.end());
  return findings;
}

}  // namespace optbench::verify
