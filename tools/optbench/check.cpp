#include "lib/step/trace/trace_search.h"
#include "tools/optbench/commands.h"
#include "tools/optbench/trace_judge.h"

namespace optbench::cli {

run::ExitStatus check(const CheckArguments& arguments) {
  const TraceJudge judge(arguments);
  return judge.deliver(subject::find_traces(arguments.traces, judge.variants())).status;
}

}  // namespace optbench::cli
