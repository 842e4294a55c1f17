#include "lib/report/gate/comparison_text.h"

#include <fmt/format.h>

#include <map>

#include "lib/core/text.h"
#include "lib/report/export/escapes.h"
#include "lib/report/terminal/text_layout.h"

namespace optbench::report {
namespace {

constexpr int64_t kMostOfAKind = 12;

// With a line in place of the rest of each kind.
std::vector<Difference> first_of_each_kind(const Comparison& comparison, bool gravest_first) {
  std::map<std::pair<Verdict, std::string>, std::vector<Difference>> kinds;
  for (const Difference& found : comparison.differences)
    kinds[{found.verdict, found.topic}].push_back(found);
  std::vector<Difference> shown;
  for (const auto& [kind, all] : kinds) {
    const int64_t count = std::min(kMostOfAKind, std::ssize(all));
    std::vector<Difference> part(all.begin(), all.begin() + count);
    if (count < std::ssize(all))
      part.push_back({kind.first, kind.second, "",
                      fmt::format("and {} more, which --json would list",
                                  with_commas(std::ssize(all) - count)),
                      ""});
    shown.insert(gravest_first ? shown.begin() : shown.end(), part.begin(), part.end());
  }
  return shown;
}

std::string word_of(const Difference& found) {
  if (found.verdict == Verdict::note) return found.topic == "speed" ? "ok" : "note";
  return found.verdict == Verdict::regression ? "REGRESSION" : "inconclusive";
}

std::string outcome_of(const Comparison& comparison) {
  const int64_t regressions = comparison.count(Verdict::regression);
  const int64_t inconclusive = comparison.count(Verdict::inconclusive);
  if (regressions > 0)
    return fmt::format("FAIL: {}{}", counted(regressions, "regression"),
                       inconclusive > 0 ? fmt::format(", {} inconclusive", inconclusive) : "");
  return inconclusive > 0 ? fmt::format("NO VERDICT: {} inconclusive", inconclusive)
                          : "PASS: no regression";
}

std::string scope_of(const Comparison& comparison) {
  return fmt::format("{}, {} and {}", counted(comparison.cases, "case"),
                     counted(comparison.digests, "digest"), counted(comparison.timings, "timing")) +
         (comparison.timings > 0
              ? fmt::format(" (up to {:g}% slower)", 100 * comparison.limits.max_slowdown)
              : "");
}

// A sentence for each way in which the gate did not pass.
std::vector<std::string> remedies_for_gate(const Comparison& comparison) {
  std::vector<std::string> remedies;
  for (const Difference& found : comparison.differences) {
    if (found.verdict == Verdict::note) continue;
    const char* remedy =
        "for a regression that is meant, make the new report the baseline. For any other, run its "
        "repro command before and after the change.";
    if (found.verdict == Verdict::inconclusive) {
      remedy =
          "for an inconclusive case, make both reports with the same arguments on the same kind "
          "of machine, and let each run finish.";
    } else if (found.topic == "failure") {
      remedy = "for a case that now fails, its repro command gives the cause and what to look at.";
    }
    verify::add_once(remedy, remedies);
  }
  return remedies;
}

}  // namespace

std::string comparison_text(const Comparison& comparison, bool colour) {
  std::string text =
      paragraph("Against ", fmt::format("{}: {}", comparison.baseline, scope_of(comparison)));
  if (!comparison.differences.empty())
    text += fmt::format("  {:<13}{:<9}{}\n", "verdict", "topic", "case");
  for (const Difference& found : first_of_each_kind(comparison, false)) {
    const std::string word = cell(word_of(found), 13);
    const std::string lead = fmt::format("  {}{:<9}", word, found.topic);
    std::string row = paragraph(lead, found.id.empty() ? found.text : found.id);
    if (colour && found.verdict != Verdict::note)
      row.replace(
          2, word.size(),
          fmt::format("\x1b[{}m{}\x1b[0m", found.verdict == Verdict::regression ? 31 : 33, word));
    text += row + (found.id.empty() ? "" : paragraph(std::string(lead.size(), ' '), found.text));
    if (found.verdict == Verdict::regression && !found.repro.empty())
      text += fmt::format("  repro: {}\n", printable(found.repro));
  }
  for (const std::string& remedy : remedies_for_gate(comparison))
    text += paragraph("Next: ", remedy);
  return fmt::format("{}\n{}\n", text, outcome_of(comparison));
}

std::string comparison_markdown(const Comparison& comparison) {
  std::string text =
      fmt::format("### optbench: {}\n\nCompared {} with {}.\n", outcome_of(comparison),
                  scope_of(comparison), markdown_code(comparison.baseline));
  const std::vector<Difference> shown = first_of_each_kind(comparison, true);
  if (!shown.empty()) text += "\n| verdict | topic | case | what changed |\n|---|---|---|---|\n";
  for (const Difference& found : shown) {
    const bool is_grave = found.verdict == Verdict::regression;
    text += fmt::format(
        "| {0}{1}{0} | {2} | {3} | {4}{5} |\n", is_grave ? "**" : "", word_of(found), found.topic,
        found.id.empty() ? "" : markdown_code(found.id), markdown_text(found.text),
        is_grave && !found.repro.empty() ? "<br>" + markdown_code(found.repro) : "");
  }
  for (const std::string& remedy : remedies_for_gate(comparison))
    text += fmt::format("\nNext: {}\n", remedy);
  return text;
}

}  // namespace optbench::report
