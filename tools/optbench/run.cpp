#include "tools/optbench/session.h"

namespace optbench::cli {

run::ExitStatus run(const RunArguments& arguments) {
  return hold_session(arguments, {&run::run_cases, "run"});
}

}  // namespace optbench::cli
