#include "lib/report/gate/comparison_text.h"
#include "lib/report/journal.h"
#include "lib/report/merge.h"
#include "tools/optbench/output.h"

namespace optbench::cli {

run::ExitStatus merge(const ReportArguments& arguments) {
  std::deque<report::SavedReport> reports;
  for (const std::string& name : arguments.reports)
    reports.emplace_back(report::read_latest(name), name);
  report::Document document = report::merge_reports(reports, arguments.output.strict);
  const auto status = static_cast<run::ExitStatus>(document.at("exit_status").get<int>());
  if (!arguments.output.baseline) report::keep_comparisons(reports, document);
  const report::SavedReport merged(std::move(document), "the merged report");
  Outputs outputs(arguments.output, {arguments.reports.begin(), arguments.reports.end()});
  if (arguments.brief)
    outputs.add("--brief", *arguments.brief, [](const report::SavedReport& saved) {
      return report::brief_text(saved.document());
    });

  const bool colour = style_for(outputs.text()).colour;
  outputs.text() << report::saved_cases_text(merged.results(), colour)
                 << report::closing_text(
                        {}, merged.results(), status,
                        {merged.gap(),
                         "run what is missing, and give optbench report all of the reports."});
  if (merged.document().contains("comparison"))
    outputs.text() << '\n'
                   << report::comparison_text(
                          report::comparison_in(merged.document().at("comparison")), colour);
  return outputs.deliver(merged.document());
}

}  // namespace optbench::cli
