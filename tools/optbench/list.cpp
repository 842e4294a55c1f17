#include <iostream>

#include "lib/core/text.h"
#include "lib/report/catalogue.h"
#include "lib/report/terminal.h"
#include "tools/optbench/commands.h"

namespace optbench::cli {

suite::ExitStatus list(const ListArguments& arguments) {
  const suite::Request& request = arguments.request;
  if (arguments.markdown) {
    std::cout << report::axes_markdown();
  } else if (request.suites.empty() && request.flags.empty() && request.filters.empty()) {
    std::cout << report::suites_text() << '\n' << report::axes_text();
  } else {
    const suite::Selection selection = suite::select_cases(request);
    for (const suite::Case& test : selection.cases) std::cout << printable(test.id) << '\n';
    std::cerr << report::dropped_text(selection);
  }
  return suite::ExitStatus::passed;
}

}  // namespace optbench::cli
