#include "lib/run/judge.h"

#include <fmt/format.h>

#include <algorithm>
#include <optional>

#include "lib/core/host/ieee_mode.h"
#include "lib/core/version.h"
#include "lib/step/trace/trace_writer.h"
#include "lib/subject/digest.h"

namespace optbench::run {
namespace {

class ProgressObserver final : public subject::StepObserver {
 public:
  ProgressObserver(const subject::RunLayout& layout, ProgressListener listener)
      : layout_(layout), listener_(std::move(listener)) {}

  void observe(const subject::StepHeader& header, const subject::StepSlice& slice) override {
    if (slice.thread == 0)
      tell(header, static_cast<double>(slice.index) / static_cast<double>(layout_.slices.size()));
  }
  void end_step(const subject::StepHeader& header) override { tell(header, 1); }

 private:
  void tell(const subject::StepHeader& header, double of_step) const {
    listener_(header.iteration, work_of(static_cast<double>(header.iteration - 1) + of_step) /
                                    work_of(static_cast<double>(layout_.iterations)));
  }

  // A streamed step takes all earlier ones again, each for about a quarter of its own cost.
  double work_of(double steps) const {
    return layout_.is_streamed() ? steps + steps * (steps - 1) / 8 : steps;
  }

  const subject::RunLayout& layout_;
  ProgressListener listener_;
};

void note_subject(const subject::SubjectDescription& tested, int threads, CaseResult& result) {
  result.tested = tested;
  result.resolved["backend"] = tested.backend;
  // The threads and the instruction set change no bit, so the command leaves them open.
  result.repro = suite::command_for(*result.test, result.resolved);
  result.resolved["threads"] = std::to_string(threads);
  result.resolved["isa"] = tested.isa;
}

void note_memory(const Rig& rig, const subject::RunLayout& layout, CaseResult& result) {
  std::vector<Rig::Bytes> all = layout.from_each_rank("the ranks' memory", rig.bytes());
  all.resize(static_cast<size_t>(rig.test.config.mesh.world()));
  for (const Rig::Bytes& bytes : all) {
    if (rig.setup.backend) result.allocated_bytes.push_back(bytes.allocated);
    result.state_bytes_per_element = std::max(
        result.state_bytes_per_element,
        static_cast<double>(bytes.state) / static_cast<double>(rig.test.model->elements()));
  }
}

verify::RunFacts facts_of(const Rig& rig, const subject::RunLayout& layout) {
  verify::RunFacts facts = rig.test.config.facts();
  facts.storages.clear();
  for (const subject::TensorRecord& tensor : layout.tensors) {
    if (!tensor.frozen && std::ranges::find(facts.storages, tensor.storage) == facts.storages.end())
      facts.storages.push_back(tensor.storage);
  }
  facts.has_exact_loss_scale = layout.loss_scale_is_exact;
  facts.has_checkpoint = rig.plan.recipe.resumes && layout.iterations > 1;
  facts.has_summation_bound = layout.summation_depth.has_value();
  facts.asks_for_clipping = rig.test.chose_clipping;
  return facts;
}

verify::Findings findings_of(const Case& test, subject::StepSource& steps,
                             const verify::CheckInputs& inputs) {
  try {
    return verify::verify(steps, test.config.checks, inputs);
  } catch (const verify::FailedThenEnded& ending) {
    // A failure outranks an error, but one that is expected or planted would hide it.
    const auto is_expected = [&](const verify::CheckResult& check) {
      return test.expected_failure(check.name) != nullptr;
    };
    if (test.config.fault != nullptr || std::ranges::all_of(*ending.failures, is_expected)) throw;
    verify::Findings findings;
    findings.checks = *ending.failures;
    findings.warnings.push_back(
        fmt::format("the case failed, and then ended early: {}", ending.what()));
    return findings;
  }
}

// Says why the ranks' bits may differ from one rank's, and what they are held to instead.
void declare_exceptions(const Rig& rig, const verify::LiveRanks& ranks,
                        verify::Findings& findings) {
  for (const std::string& reason : ranks.subject.topology().inexact_because)
    findings.exceptions.push_back(
        reason + ": the gradient is held to a summation bound, and all after it is bitwise");
  if (!rig.test.config.grads)
    findings.exceptions.emplace_back(
        "a network's matrix products depend on the machine, so the case has no digest");
  std::set<std::string> covers;
  for (size_t tensor = 0; tensor < rig.plan.tensors.size(); ++tensor) {
    for (const std::optional<SlotFormat>& format : rig.plan.tensors[tensor].storage.slots.items) {
      if (!format || ranks.holdings.scale_ranges(tensor, *format).empty()) continue;
      covers.insert(format->block == kPerTensor ? "a scale covers a rank's piece, not its tensor"
                                                : "tp cuts the state's blocks");
    }
  }
  const CaseConfig& config = rig.test.config;
  const bool has_blocks = config.uses(Algorithm::muon) && config.mesh.tp > 1 &&
                          config.muon_tp_mode == optim::TpMode::blockwise;
  if (has_blocks)
    findings.exceptions.emplace_back(
        "--muon-tp-mode blockwise orthogonalises each rank's block alone: the state is bitwise the "
        "reference's on those blocks, but not one rank's");
  findings.differs_from_one_rank = !covers.empty() || has_blocks;
  if (!covers.empty() && !rig.test.config.runs("drift"))
    findings.add(
        verify::not_checked("drift", "only it can say what the layout's other scales cost"));
  for (const std::string& cover : covers)
    findings.exceptions.push_back(
        cover + ": the state is bitwise the reference's with those ranges, but not one rank's");
}

// A case has no digest where its bits depend on the machine: under a subject's own arithmetic, a
// network's matrix products, or a communicator's order of summation.
std::optional<std::string> digest_of(const Rig& rig, const subject::RunLayout& layout) {
  const CaseConfig& config = rig.test.config;
  if (!layout.promises.reference_bits || !config.grads ||
      (layout.summation_depth && config.distributed.reduce != optim::ReduceOrder::ordered))
    return std::nullopt;
  if (rig.ranks() == nullptr) return subject::state_digest(rig.state(), layout);
  return subject::state_digest(
      subject::GatheredState(*rig.world, rig.ranks()->holdings, rig.state()), layout);
}

}  // namespace

void judge(Rig& rig, const ProgressListener& progress, CaseResult& result) {
  const IeeeMode ieee;
  const subject::SubjectDescription tested = rig.make_subject();
  note_subject(tested, rig.setup.threads, result);
  subject::StepSource& steps = rig.start();
  const subject::RunLayout& layout = steps.layout();
  note_memory(rig, layout, result);

  ProgressObserver observer(layout, progress);
  verify::CheckInputs inputs{
      .facts = facts_of(rig, layout), .ranks = rig.ranks(), .observers = {&observer}};
  std::optional<subject::TraceWriter> trace;
  if (!result.trace.empty()) {
    const std::string producer =
        rig.test.config.tests_library() ? fmt::format("optbench {}", version()) : tested.subject;
    inputs.observers.push_back(
        &trace.emplace(layout, result.trace, rig.options.trace_steps, producer));
  }
  verify::Findings& findings = result.findings = findings_of(rig.test, steps, inputs);
  result.facts = inputs.facts;
  findings.warnings.insert(findings.warnings.end(), rig.warnings.begin(), rig.warnings.end());
  findings.unchecked.insert(findings.unchecked.end(), rig.plan.unchecked.begin(),
                            rig.plan.unchecked.end());
  if (layout.is_streamed() && !rig.test.config.low_memory)
    findings.warnings.emplace_back(
        "the host had no room for copies of the state, so the case was streamed: its checks are "
        "the same, but its time grows with the square of the steps");
  if (rig.ranks() != nullptr) declare_exceptions(rig, *rig.ranks(), findings);
  if (const std::string_view reason = rig.test.config.inexact_products(); !reason.empty())
    findings.exceptions.push_back(fmt::format(
        "{}: the update is held to its bounds and not to the reference's bits, and has no digest",
        reason));
  result.digest = digest_of(rig, layout);
}

void judge(verify::RecordedJob& job, CaseResult& result) {
  const IeeeMode ieee;
  const subject::Trace& trace = job.source.trace();
  verify::Findings& findings = result.findings =
      verify::verify(job.source, job.selection, {.job = &job});
  // The recorder's own failure, or a rule that is not known, is the better reason.
  if (const verify::CheckResult* step = findings.find("step");
      step != nullptr && step->status == Status::skip &&
      !findings.no_verdict.starts_with("the recorder") &&
      findings.no_verdict.find(" was not checked: ") == std::string::npos)
    findings.no_verdict =
        "step not checked: " +
        (trace.files().empty() ? "the job ended before a step was recorded" : step->reason);
  status_from_checks(result);
  const std::string missing = trace.ranks_lost();
  if (missing.empty()) return;
  if (result.status == Status::fail) return findings.warnings.push_back(missing);
  result.status = Status::error;
  result.reason = missing;
}

}  // namespace optbench::run
