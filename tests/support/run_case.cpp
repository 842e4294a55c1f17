#include "tests/support/run_case.h"

#include <stdexcept>

#include "lib/core/text.h"
#include "lib/report/terminal/terminal.h"

namespace optbench::test {

suite::Request request_of(const std::string& words) {
  suite::Request request;
  for (const std::string& word : split(words, ' ')) {
    const size_t equals = word.find('=');
    if (equals != std::string::npos) {
      request.flags[word.substr(0, equals)] = {word.substr(equals + 1)};
    } else if (!word.empty()) {
      request.suites.push_back(word);
    }
  }
  return request;
}

Run::Run(const std::string& words, const subject::FaultHooks& hooks, const run::RunOptions& options)
    : selection_(suite::select_cases(request_of(words))) {
  for (suite::Case& test : selection_.cases) test.hooks = hooks;
  run::ResultSink silent;
  results_ = run::run_cases(selection_.cases, options, silent);
}

const run::CaseResult& Run::result() const {
  if (results_.size() != 1) throw std::logic_error("the run has several cases");
  return results_.front();
}

const verify::CheckResult& Run::check(const std::string& name) const {
  if (const verify::CheckResult* found = result().findings.find(name)) return *found;
  throw std::logic_error("no check " + name + " ran: " + result().reason);
}

std::string Run::warnings() const {
  std::string text;
  for (const std::string& warning : result().findings.warnings) text += warning + "\n";
  return text;
}

std::string Run::problems() const {
  const run::ExitStatus status = exit_status(run::Summary(results_), false);
  return status == run::ExitStatus::passed ? ""
                                           : report::closing_text(selection_, results_, status);
}

}  // namespace optbench::test
