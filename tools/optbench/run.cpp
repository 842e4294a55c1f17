#include "tools/optbench/session.h"

namespace optbench::cli {

suite::ExitStatus run(const RunArguments& arguments) {
  return hold_session(arguments, {&suite::run_cases, "run"});
}

}  // namespace optbench::cli
