#include "lib/report/terminal/fault_table.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <set>
#include "lib/report/terminal/text_layout.h"
#include "lib/subject/faults/fault.h"

namespace optbench::report {

std::string fault_table(const std::vector<run::CaseResult>& results) {
  std::multiset<std::string> rows;
  int planted = 0;
  int caught = 0;
  int seen = 0;
  for (const run::CaseResult& result : results) {
    if (!result.fault) continue;
    const subject::Fault& fault = *result.test->config.fault;
    ++planted;
    caught += result.status == verify::Status::xfail ? 1 : 0;
    seen += result.fault->usual_test_sees ? 1 : 0;
    rows.insert(paragraph(fmt::format("  {} {:<9} {:<6} ", fault.name.substr(0, 3),
                                      result.fault->is_caught ? fault.check : "MISSED",
                                      result.fault->usual_test_sees ? "sees" : "misses"),
                          fault.mechanism));
  }
  if (planted == 0) return "";
  return fmt::format(
      "\nRe-created faults: {} of {} caught, with their controls passing; the usual test sees {}\n"
      "  id  caught by usual  mechanism\n{}",
      caught, planted, seen, fmt::join(rows, ""));
}

}  // namespace optbench::report
