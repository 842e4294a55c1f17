#include "lib/run/scope.h"

#include <fmt/format.h>

#include <algorithm>
#include <map>

#include "lib/core/text.h"
#include "lib/verify/check_table.h"

namespace optbench::suite {
namespace {

void add_once(const std::string& text, std::vector<std::string>& texts) {
  if (std::find(texts.begin(), texts.end(), text) == texts.end()) texts.push_back(text);
}

// A warning about a question that stayed open reads "WHAT not checked: WHY", "WHAT not checked
// WHERE", or the same with "not verified".
std::optional<std::string> open_question_in(const std::string& warning) {
  for (const std::string_view link : {" not checked", " not verified"}) {
    const size_t at = warning.find(link);
    const size_t rest = warning.find_first_not_of(": ", at + link.size());
    if (at != std::string::npos && rest != std::string::npos && warning.find(':') >= at)
      return fmt::format("{} ({})", warning.substr(0, at), warning.substr(rest));
  }
  return std::nullopt;
}

}  // namespace

Scope scope_of(const CaseResult& result) {
  const verify::Findings& findings = result.findings;
  Scope scope;
  for (const verify::CheckResult& check : findings.checks) {
    const std::string_view topic = verify::check_named(check.name).topic;
    if (check.status != Status::skip)
      add_once(topic.empty() ? check.name : std::string(topic), scope.checked);
  }
  for (const std::string& text : findings.checked) add_once(text, scope.checked);
  for (const std::string& warning : findings.warnings) {
    if (const std::optional<std::string> text = open_question_in(warning))
      add_once(*text, scope.unchecked);
  }
  for (const std::string& text : findings.unchecked) add_once(text, scope.unchecked);
  return scope;
}

Scope scope_of(const std::vector<CaseResult>& results) {
  Scope all;
  std::map<std::string, int64_t> cases;  // by what was not checked, without the why
  const auto topic_of = [](const std::string& text) { return text.substr(0, text.find(" (")); };
  int64_t skipped = 0;
  for (const CaseResult& result : results) {
    skipped += result.status == Status::skip ? 1 : 0;
    const Scope own = result.status == Status::skip ? Scope{} : scope_of(result);
    for (const std::string& text : own.checked) add_once(text, all.checked);
    for (const std::string& text : own.unchecked) {
      if (cases[topic_of(text)]++ == 0) all.unchecked.push_back(text);
    }
  }
  for (std::string& text : all.unchecked) {
    const std::string topic = topic_of(text);
    if (cases[topic] < std::ssize(results) - skipped)
      text.insert(topic.size(), " in " + counted(cases[topic], "case"));
  }
  if (skipped > 0) all.unchecked.push_back(counted(skipped, "skipped case"));
  return all;
}

}  // namespace optbench::suite
