// A report in other formats. docs/reference/reports.md describes each.
#pragma once

#include <string>

#include "lib/report/saved_report.h"

namespace optbench::report {

std::string junit_xml(const SavedReport& report);
std::string csv_table(const SavedReport& report);
std::string html_page(const SavedReport& report);

}  // namespace optbench::report
