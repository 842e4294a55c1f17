#include <iostream>

#include "lib/report/gate/comparison_text.h"
#include "lib/report/journal.h"
#include "lib/report/json_report.h"
#include "tools/optbench/output.h"

namespace optbench::cli {

run::ExitStatus compare(const CompareArguments& arguments) {
  const report::GateLimits limits = limits_of(arguments.gate);
  const report::SavedReport baseline(report::read_document(arguments.baseline), arguments.baseline);
  const report::SavedReport fresh(report::read_latest(arguments.fresh), arguments.fresh);
  std::optional<report::Destination> json;
  if (arguments.json)
    json.emplace(*arguments.json,
                 std::vector<std::filesystem::path>{arguments.baseline, arguments.fresh});

  const report::Comparison comparison = compare_reports(baseline, fresh, limits);
  std::ostream& out = json ? text_stream(*json) : std::cout;
  out << (arguments.markdown ? report::comparison_markdown(comparison)
                             : report::comparison_text(comparison, style_for(out).colour))
      << std::flush;
  if (!json) return comparison.exit_status();
  return save_result(*json, report::report_text(comparison_json(comparison)),
                     comparison.exit_status());
}

}  // namespace optbench::cli
