#include <iostream>
#include <optional>

#include "lib/report/terminal/plan_report.h"
#include "lib/report/terminal/recipe_report.h"
#include "lib/report/terminal/terminal.h"
#include "lib/report/terminal/text_layout.h"
#include "tools/optbench/commands.h"
#include "tools/optbench/output.h"

namespace optbench::cli {

run::ExitStatus plan(const PlanArguments& arguments) {
  const suite::Selection selection = suite::select_cases(suite::or_defaults(
      with_imported_recipe(arguments.request, arguments.from, /*is_planned=*/true)));
  std::optional<report::Destination> destination;
  if (arguments.json) destination.emplace(*arguments.json, selection.inputs);
  std::ostream& out = destination ? text_stream(*destination) : std::cout;

  out << report::recipe_text(selection);
  std::vector<report::PlannedCase> plans;
  for (const suite::Case& test : selection.cases) {
    plans.push_back(
        {&test, run::cost_of_case(suite::plan_case(test.config, *test.model, test.steps))});
    out << (plans.size() > 1 ? "\n" : "") << report::plan_text(plans.back()) << std::flush;
  }
  out << report::dropped_text(selection)
      << (plans.empty() ? "No case was planned: --filter or --shard left none.\n"
                        : report::plan_legend());
  auto status = plans.empty() ? run::ExitStatus::no_verdict : run::ExitStatus::passed;
  using Effect = suite::UnappliedSetting::Effect;
  const std::string open =
      selection.recipe ? selection.recipe->why_no_verdict({Effect::update, Effect::schedule}) : "";
  if (!open.empty()) {
    out << report::paragraph("NO VERDICT: ", open);
    status = run::ExitStatus::no_verdict;
  }
  for (const report::PlannedCase& planned : plans) {
    if (!planned.cost.fault.empty()) status = run::ExitStatus::failed;
  }
  if (!destination) return status;
  return save_result(*destination, report::plan_json(selection, plans), status);
}

}  // namespace optbench::cli
