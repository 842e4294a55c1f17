// The files in lib/report/export/page, compiled in.
#pragma once

#include <string_view>

namespace optbench::report {

std::string_view page_style();
std::string_view page_script();

}  // namespace optbench::report
