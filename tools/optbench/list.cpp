#include <iostream>

#include "lib/core/text.h"
#include "lib/report/terminal/catalogue.h"
#include "lib/report/terminal/recipe_report.h"
#include "lib/report/terminal/terminal.h"
#include "tools/optbench/commands.h"

namespace optbench::cli {

run::ExitStatus list(const ListArguments& arguments) {
  const suite::Request request = with_imported_recipe(arguments.request, arguments.from);
  if (!arguments.groups && request.suites.empty() && request.flags.empty() &&
      request.filters.empty() && !request.shard && !request.recipe) {
    std::cout << report::suites_text() << '\n' << report::axes_text();
  } else {
    const suite::Selection selection =
        suite::select_cases(arguments.groups ? suite::or_defaults(request) : request);
    std::cerr << report::recipe_text(selection);
    for (const suite::Case& test : selection.cases)
      std::cout << printable(test.id) << '\n'
                << (arguments.groups ? report::groups_text(test) : "");
    std::cerr << report::dropped_text(selection);
  }
  return run::ExitStatus::passed;
}

}  // namespace optbench::cli
