#include "lib/report/terminal/catalogue.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <utility>

#include "lib/core/text.h"
#include "lib/report/terminal/text_layout.h"
#include "lib/suite/case_plan.h"
#include "lib/suite/selection.h"

namespace optbench::report {
namespace {

struct Members {
  std::vector<std::string> names;
  int64_t elements = 0;

  std::string text(const std::string& heading) const {
    return fmt::format("  {}: {}, {}\n", heading, counted(std::ssize(names), "tensor"),
                       counted(elements, "element")) +
           paragraph("    ", fmt::format("{}", fmt::join(names, ", ")));
  }
};

std::string settings_text(const ParamGroup& group, const Schedule& schedule) {
  std::string text =
      fmt::format("{}, lr {:g}", name_of(group.values.algorithm), group.values.lr * group.lr_mult);
  if (schedule.style != LrStyle::constant && !schedule.is_cyclic())
    text += fmt::format(" down to {:g}", group.min_lr * group.lr_mult);
  if (!schedule.weight_decay || group.wd_mult == 0)
    return text + fmt::format(", decay {:g}", group.values.weight_decay * group.wd_mult);
  return text + fmt::format(", decay {:g} up to {:g}", schedule.weight_decay->start,
                            schedule.weight_decay->end);
}

}  // namespace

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

std::string groups_text(const suite::Case& test) {
  const suite::CasePlan plan = suite::plan_case(test.config, *test.model, test.steps);
  std::vector<Members> groups(plan.recipe.groups.size());
  Members frozen;
  for (const subject::TensorRecord& tensor : plan.tensors) {
    Members& members = tensor.frozen ? frozen : groups[tensor.group];
    members.names.push_back(tensor.name);
    members.elements += element_count(tensor.shape);
  }
  std::string text;
  for (size_t index = 0; index < groups.size(); ++index) {
    text += groups[index].text(fmt::format(
        "group {} ({})", index, settings_text(plan.recipe.groups[index], plan.recipe.schedule)));
  }
  if (!frozen.names.empty()) text += frozen.text("frozen");
  for (const std::string& warning : plan.warnings) text += paragraph("  warning: ", warning);
  return text;
}

}  // namespace optbench::report
