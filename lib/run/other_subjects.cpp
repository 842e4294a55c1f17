#include "lib/run/other_subjects.h"

#include <fmt/format.h>

#include "lib/subject/faults/fault.h"

namespace optbench::run {
namespace {

std::string format_text(const subject::TensorRecord& tensor, Slot slot) {
  if (!tensor.storage.has(slot)) return "nothing";
  const SlotFormat& format = tensor.storage.format(slot);
  if (const auto& book = format.codebook)
    return fmt::format("{} codes in blocks of {}", book->codes.size(), format.block);
  return fmt::format(
      "{}{}{}{}", format.rounding == Rounding::stochastic ? "stochastic " : "",
      format.scaled ? "scaled " : "", format.split ? "a remainder" : traits(format.dtype).name,
      format.scaled && format.block != kPerTensor ? fmt::format(" in blocks of {}", format.block)
                                                  : "");
}

void compare_formats(const std::vector<subject::TensorRecord>& asked,
                     const std::vector<subject::TensorRecord>& own,
                     std::vector<std::string>& warnings) {
  std::set<std::string> differences;
  for (size_t index = 0; index < asked.size(); ++index) {
    for (const Slot slot : kSlots) {
      const std::string wanted = format_text(asked[index], slot);
      const std::string kept = format_text(own[index], slot);
      if (wanted == kept) continue;
      const std::string text =
          fmt::format("it keeps {} as {}, not as {}", name_of(slot), kept, wanted);
      if (wanted != "fp32") throw subject::Unsupported(text);
      differences.insert(text);
    }
  }
  warnings.insert(warnings.end(), differences.begin(), differences.end());
}

}  // namespace

std::string library_only_feature(const CaseConfig& config) {
  if (config.tests_library()) return "";
  if (config.has_ranks())
    return "only optbench is driven over ranks; record a trace of the job instead";
  if (config.fp8_param_gather) return "only optbench is driven with FP8 parameters";
  if (config.low_memory)
    return "--low-memory replays the reference's bits, which only optbench has";
  if (config.reload == subject::Reload::state_dict)
    return "only optbench reloads from a state dict";
  return "";
}

std::unique_ptr<subject::Subject> make_other_subject(const Case& test, const RunOptions& options,
                                                     int threads, suite::CasePlan& plan,
                                                     std::vector<std::string>& warnings,
                                                     bool is_timed) {
  const CaseConfig& config = test.config;
  const std::vector<subject::TensorRecord> asked = plan.tensors;
  const subject::SubjectRequest request{plan.tensors,
                                        plan.recipe,
                                        test.steps,
                                        config.seed,
                                        config.backend,
                                        threads,
                                        config.view_offset,
                                        config.memory_format,
                                        config.restart_memory_format,
                                        test.is_timed,
                                        is_timed};
  const auto registered = subject::registered_subjects().find(config.subject);
  std::unique_ptr<subject::Subject> made;
  if (config.fault != nullptr) {
    made = subject::make_scalar_subject(request, config.fault->scalar);
  } else if (registered != subject::registered_subjects().end()) {
    made = registered->second(request);
  } else {
    made = options.python->make_subject(config.subject, request);
  }
  compare_formats(asked, plan.tensors, warnings);
  for (subject::TensorRecord& tensor : plan.tensors) config.variants.apply_to(tensor.storage);
  return made;
}

}  // namespace optbench::run
