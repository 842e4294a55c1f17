#include "lib/report/terminal/trace_text.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "lib/core/text.h"
#include "lib/report/terminal/case_table.h"
#include "lib/report/terminal/failure_text.h"
#include "lib/report/terminal/text_layout.h"

namespace optbench::report {
namespace {

// Empty if the runs are the same or equivalent.
std::string_view remedy_for_traces(const verify::TraceDifference& difference) {
  using Kind = verify::TraceDifference::Kind;
  using Verdict = verify::TraceDifference::Verdict;
  if (difference.verdict() == Verdict::undecided)
    return "record both runs again, from the same weights and data, at the same early --steps.";
  if (difference.verdict() != Verdict::different) return "";
  if (difference.kind == Kind::mathematics)
    return "optbench check on each trace tells whose update is wrong, and what to look at.";
  if (difference.kind == Kind::rounding)
    return "both updates are right. For equal bits, give both runs the same kernel (fused or "
           "foreach), dtypes and kind of device.";
  return "give both runs the same weights, data and settings, with dropout off. If they have "
         "those, look at how each scales its loss and reduces its gradients, and run optbench "
         "check on each.";
}

}  // namespace

std::string trace_text(size_t number, const run::CaseResult& result, bool colour) {
  const subject::Trace& trace = *result.recorded;
  const std::string indent(12, ' ');
  std::vector<std::string> contents{fmt::format("{} from {} to {}",
                                                counted(std::ssize(trace.files()), "step"),
                                                trace.first_step(), trace.last_step())};
  if (trace.files().empty()) contents = {"no step"};
  if (trace.world_size > 1) contents.push_back(counted(trace.world_size, "rank"));
  if (const std::optional<verify::Coverage>& coverage = result.findings.coverage;
      coverage && coverage->tensors > 0) {
    const std::string share =
        coverage->saved == coverage->elements
            ? "all"
            : fmt::format("{:.3g}%", 100 * static_cast<double>(coverage->saved) /
                                         static_cast<double>(coverage->elements));
    contents.push_back(fmt::format("{} of {} in {}", share, counted(coverage->elements, "element"),
                                   counted(coverage->tensors, "tensor")));
  }
  const std::string checks = checks_in_words(result);
  return fmt::format("{:>4} {}{}\n", number, status_text(result.status, colour),
                     printable(result.test->id)) +
         paragraph(indent, fmt::format("{}", fmt::join(contents, ", "))) +
         (checks.empty() ? "" : paragraph(indent, checks));
}

std::string diff_text(const verify::TraceDifference& difference) {
  using Verdict = verify::TraceDifference::Verdict;
  const Verdict verdict = difference.verdict();
  const std::optional<verify::Equivalence>& found = difference.equivalence;
  std::string text;
  if (const std::optional<verify::Failure>& first = difference.first) {
    text += paragraph(verdict == Verdict::different ? "First difference: " : "The bits part at: ",
                      location_of(*first));
    if (!std::isnan(first->expected) || !std::isnan(first->actual))
      text += paragraph("  ", fmt::format("{} in the first, {} in the second",
                                          value_text(first->expected), value_text(first->actual)));
    text += paragraph("  ", difference.explanation);
  }
  for (const std::string& warning : difference.warnings) text += paragraph("Warning: ", warning);
  if (const std::string_view remedy = remedy_for_traces(difference); !remedy.empty())
    text += paragraph("Next: ", remedy);
  if (verdict == Verdict::different)
    return text + paragraph("DIFFERENT: ", fmt::format("the {} changed{}", name_of(difference.kind),
                                                       found ? ": " + found->finding : ""));
  if (verdict == Verdict::equivalent && found)
    return text + paragraph("EQUIVALENT: ", found->finding);
  if (found)
    return text +
           paragraph("NO VERDICT: ", found->verdict == verify::Equivalence::Verdict::undecided
                                         ? found->finding
                                         : "what could be compared differs only within rounding");
  return text + fmt::format("{}: {} of {} are equal, bit for bit\n",
                            verdict == Verdict::same ? "SAME" : "NO VERDICT",
                            counted(difference.compared, "value"),
                            counted(difference.steps, "step"));
}

}  // namespace optbench::report
