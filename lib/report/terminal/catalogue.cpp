#include "lib/report/terminal/catalogue.h"

#include <fmt/format.h>

#include <utility>

#include "lib/core/text.h"
#include "lib/report/terminal/text_layout.h"
#include "lib/suite/selection.h"

namespace optbench::report {

std::string suites_text() {
  std::string text = "Suites\n";
  for (const suite::BuiltInSuite& built_in : suite::built_in_suites()) {
    const std::string name(built_in.name);
    const int64_t count = std::ssize(suite::select_cases({{name}, {}, {}}).cases);
    text += paragraph(fmt::format("  {:<19}{:>9}  ", name, counted(count, "case")),
                      suite::load_suite(name).description);
  }
  return text;
}

std::string axes_text() {
  std::string text = "Axes: each is a flag that takes a comma list, and a suite key with _ for -\n";
  std::string section;
  for (const suite::Axis& axis : suite::axes()) {
    if (std::exchange(section, axis.section) != axis.section)
      text += fmt::format("\n{}\n", section);
    const std::string fallback =
        axis.fallback.empty() ? "" : fmt::format(" (default {})", axis.fallback);
    text += paragraph(fmt::format("  {:<27}", suite::flag_of(axis.name)), axis.help + fallback);
    text += paragraph(std::string(31, ' '), axis.domain.description);
  }
  return text;
}

std::string axes_markdown() {
  std::string text;
  std::string section;
  for (const suite::Axis& axis : suite::axes()) {
    if (std::exchange(section, axis.section) != axis.section) {
      text += fmt::format("\n## {}\n\n| flag | default | meaning | values |\n|---|---|---|---|\n",
                          section);
    }
    text += fmt::format("| `{}` | {} | {} | {} |\n", suite::flag_of(axis.name), axis.fallback,
                        axis.help, axis.domain.description);
  }
  return text;
}

}  // namespace optbench::report
