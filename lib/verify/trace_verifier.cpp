#include "lib/verify/trace_verifier.h"

#include "lib/verify/continuity_check.h"
#include "lib/verify/trace_norm_check.h"
#include "lib/verify/trace_replicas_check.h"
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

}  // namespace

Findings verify_trace(const subject::Trace& trace, ThreadPool& pool, bool with_reference) {
  subject::TraceSource source(trace, pool);
  std::vector<std::unique_ptr<Check>> checks;
  checks.push_back(make_trace_norm_check(source));
  checks.push_back(make_continuity_check(source));
  checks.push_back(make_trace_replicas_check(source));
  checks.push_back(std::make_unique<CoverageCount>(source.layout()));
  CheckSelection selection{{"step", "rounding"}};
  if (with_reference) selection.names.insert("reference");
  Findings findings = verify(source, selection, {}, std::move(checks));
  findings.warnings.insert(findings.warnings.end(), trace.warnings.begin(), trace.warnings.end());
  return findings;
}

}  // namespace optbench::verify
