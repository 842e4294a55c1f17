#include "lib/report/terminal/checkpoint_text.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <cmath>
#include <map>

#include "lib/core/text.h"
#include "lib/report/terminal/case_table.h"
#include "lib/report/terminal/text_layout.h"
#include "lib/verify/checkpoint/health.h"

namespace optbench::report {
namespace {

using verify::TensorHealth;

constexpr size_t kDifferencesShownOfKind = 6;

// As "exp_avg fp32, exp_avg_sq bf16 or fp32".
std::string saved_formats_text(const std::vector<TensorHealth>& tensors) {
  std::map<std::string, std::vector<std::string>> by_array;
  for (const TensorHealth& tensor : tensors) {
    for (const auto& [key, format] : tensor.formats) verify::add_once(format, by_array[key]);
  }
  std::vector<std::string> parts;
  parts.reserve(by_array.size());
  for (const auto& [key, formats] : by_array)
    parts.push_back(fmt::format("{} {}", key, fmt::join(formats, " or ")));
  return fmt::format("{}", fmt::join(parts, ", "));
}

std::string update_sizes_text(const std::vector<TensorHealth>& tensors) {
  std::vector<std::pair<double, std::string>> sizes;
  for (const TensorHealth& tensor : tensors) {
    if (tensor.direction_rms && std::isfinite(*tensor.direction_rms))
      sizes.emplace_back(*tensor.direction_rms, tensor.name);
  }
  if (sizes.empty()) return "";
  std::ranges::sort(sizes);
  return fmt::format(
      "update size (RMS, in units of the lr): median {:.2g}, from {:.2g} ({}) to {:.2g} ({})",
      sizes[sizes.size() / 2].first, sizes.front().first, sizes.front().second, sizes.back().first,
      sizes.back().second);
}

std::string diff_verdict_text(const verify::CheckpointDifference& difference,
                              const std::vector<std::string>& kinds) {
  using Verdict = verify::CheckpointDifference::Verdict;
  const std::string apart = counted(difference.steps_apart, "step");
  switch (difference.verdict()) {
    case Verdict::same:
      return paragraph("SAME: ",
                       fmt::format("all {} are equal, and so are the counts and settings of {}",
                                   counted(difference.compared, "value"),
                                   counted(difference.tensors, "tensor")));
    case Verdict::continues:
      return paragraph(
          "CONTINUES: ",
          fmt::format("the {} is {} after the {}, and the moments and counts of {} are ones that "
                      "those steps can give",
                      difference.is_reversed ? "first" : "second", apart,
                      difference.is_reversed ? "second" : "first",
                      counted(difference.tensors, "tensor")));
    case Verdict::different:
      return paragraph(
          "DIFFERENT: ",
          fmt::format(
              "{}{}", fmt::join(kinds, ", "),
              difference.steps_apart > 0 ? "; the second is not the first, " + apart + " on" : ""));
    case Verdict::undecided:
      break;
  }
  return paragraph("NO VERDICT: ", difference.doubts.front());
}

// Empty if the second checkpoint is the first, or goes on from it.
std::string_view remedy_for_checkpoints(const verify::CheckpointDifference& difference) {
  using Verdict = verify::CheckpointDifference::Verdict;
  if (difference.verdict() == Verdict::undecided)
    return "compare checkpoints that are few steps apart, and whose optimizer was given "
           "model.named_parameters(), so that its tensors can be paired by name.";
  if (difference.verdict() != Verdict::different) return "";
  return difference.steps_apart > 0
             ? "if both are of one run, look at what it loaded when it restarted between them. "
               "optbench check tells whether each is sound by itself."
             : "look at how the code that made the second treats the tensors above. optbench check "
               "tells whether each is sound by itself.";
}

}  // namespace

std::string checkpoint_text(size_t number, const run::CaseResult& result, bool colour) {
  const verify::CheckpointHealth& health = *result.checkpoint;
  const verify::Coverage size = result.findings.coverage.value_or(verify::Coverage{});
  std::vector<std::string> contents{health.kind};
  contents.insert(contents.end(), health.rules.begin(), health.rules.end());
  if (health.step) contents.push_back("step " + with_commas(*health.step));
  if (health.ranks > 1) contents.push_back(counted(health.ranks, "rank"));
  contents.push_back(fmt::format("state for {} in {}", counted(size.elements, "weight"),
                                 counted(size.tensors, "tensor")));
  std::string text = fmt::format("{:>4} {}{}\n", number, status_text(result.status, colour),
                                 printable(result.test->id));
  for (const std::string& line :
       {fmt::format("{}", fmt::join(contents, ", ")), saved_formats_text(health.tensors),
        update_sizes_text(health.tensors), checks_in_words(result)}) {
    if (!line.empty()) text += paragraph(std::string(12, ' '), line);
  }
  return text;
}

std::string checkpoint_diff_text(const verify::CheckpointDifference& difference) {
  std::map<std::string, std::vector<std::string>> by_kind;
  for (const verify::StateDifference& one : difference.differences)
    by_kind[one.kind].push_back(one.text);
  std::string text;
  std::vector<std::string> kinds;
  for (const auto& [kind, texts] : by_kind) {
    kinds.push_back(fmt::format("{} ({})", kind, with_commas(std::ssize(texts))));
    for (size_t at = 0; at < std::min(texts.size(), kDifferencesShownOfKind); ++at)
      text += paragraph(kind + ": ", texts[at]);
    if (texts.size() > kDifferencesShownOfKind)
      text += paragraph(kind + ": ", fmt::format("and {} more, which --json lists",
                                                 texts.size() - kDifferencesShownOfKind));
  }
  for (const std::string& note : difference.notes) text += paragraph("Note: ", note);
  // Without a difference, the first doubt is the verdict's own sentence.
  for (size_t at = kinds.empty() ? 1 : 0; at < difference.doubts.size(); ++at)
    text += paragraph("Warning: ", difference.doubts[at]);
  if (const std::string_view remedy = remedy_for_checkpoints(difference); !remedy.empty())
    text += paragraph("Next: ", remedy);
  text += diff_verdict_text(difference, kinds);
  if (!kinds.empty() || !difference.doubts.empty()) return text;
  return text +
         paragraph("Not compared: ", fmt::format("{}.", fmt::join(difference.not_compared, "; ")));
}

}  // namespace optbench::report
