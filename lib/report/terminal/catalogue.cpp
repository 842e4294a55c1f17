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
  std::string text = "Axes\n";
  for (
      const char* words :
      {"An axis is a setting of a case. Each is a flag of run, bench, plan, list and advise, and a "
       "key of a suite file, with _ for -. Setting an axis that a case ignores draws a warning.",
       "A comma list gives one case for each value, unless the axis takes \"one list\", and "
       "several lists multiply. A switch alone means true. Values have other spellings too, such "
       "as bfloat16, 1e3, 1_000 and yes.",
       "[TYPE:]PATTERN picks tensors by name. TYPE is contains (the default), startswith, endswith "
       "or regex. optbench list --groups shows what the patterns picked."})
    text += paragraph("  ", words);
  std::string section;
  for (const suite::Axis& axis : suite::axes()) {
    if (std::exchange(section, axis.section) != axis.section)
      text += fmt::format("\n{}\n", section);
    std::string facts = axis.fallback.empty() ? "" : fmt::format("Default: {}. ", axis.fallback);
    facts += fmt::format("Values: {}.", axis.domain.description);
    for (const std::string& alias : axis.aliases)
      facts += fmt::format(" Also {}.", suite::flag_of(alias));
    text += definition(suite::flag_of(axis.name), axis.help, kFlagColumn) +
            definition("", facts, kFlagColumn);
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
