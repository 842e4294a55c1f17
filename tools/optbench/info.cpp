#include <iostream>

#include "lib/report/environment.h"
#include "tools/optbench/commands.h"

namespace optbench::cli {

run::ExitStatus info() {
  report::print_environment(report::current_environment(), std::cout);
  return run::ExitStatus::passed;
}

}  // namespace optbench::cli
