#include "lib/run/scope.h"

#include <algorithm>
#include <map>

#include "lib/core/text.h"
#include "lib/verify/check_table.h"

namespace optbench::run {

using verify::add_once;
using verify::Unchecked;

namespace {

// What the run warned of comes first, and an item that was noted twice comes once.
std::vector<Unchecked> open_questions(const verify::Findings& findings) {
  std::vector<Unchecked> items;
  for (const Unchecked& item : findings.unchecked) {
    if (std::ranges::find(items, item.text(), &Unchecked::text) == items.end())
      items.push_back(item);
  }
  const auto place = [&](const Unchecked& item) {
    return std::ranges::find(findings.warnings, item.warning);
  };
  std::ranges::stable_sort(items, {}, place);
  return items;
}

}  // namespace

Scope scope_of(const CaseResult& result) {
  Scope scope;
  for (const verify::CheckResult& check : result.findings.checks) {
    const std::string_view meaning = verify::check_named(check.name).meaning;
    if (check.status != Status::skip)
      add_once(meaning.empty() ? check.name : std::string(meaning), scope.checked);
  }
  for (const std::string& text : result.findings.checked) add_once(text, scope.checked);
  for (const Unchecked& item : open_questions(result.findings))
    scope.unchecked.push_back(item.text());
  return scope;
}

Scope scope_of(const std::vector<CaseResult>& results) {
  Scope all;
  std::vector<Unchecked> items;
  std::map<std::string, int64_t> cases;  // by what was not checked
  int64_t skipped = 0;
  for (const CaseResult& result : results) {
    if (result.status == Status::skip) {
      ++skipped;
      continue;
    }
    for (const std::string& text : scope_of(result).checked) add_once(text, all.checked);
    for (const Unchecked& item : open_questions(result.findings)) {
      if (cases[item.what]++ == 0) items.push_back(item);
    }
  }
  for (Unchecked& item : items) {
    if (const int64_t count = cases[item.what]; count < std::ssize(results) - skipped)
      item.what += " in " + counted(count, "case");
    all.unchecked.push_back(item.text());
  }
  if (skipped > 0) all.unchecked.push_back(counted(skipped, "skipped case"));
  return all;
}

}  // namespace optbench::run
