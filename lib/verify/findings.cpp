#include "lib/verify/findings.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <utility>

#include "lib/verify/check_table.h"

namespace optbench::verify {

std::string_view name_of(Status status) {
  constexpr std::array kNames{"pass", "fail", "xfail", "skip", "error"};
  return kNames.at(static_cast<size_t>(status));
}

CheckResult judge(std::string name, double value, double limit, int64_t compared) {
  std::string kind(name_of(check_named(name).kind));
  CheckResult result{
      std::move(name), std::move(kind), Status::fail, value, limit, compared, {}, {}, {}};
  if (value <= limit) result.status = compared > 0 ? Status::pass : Status::skip;
  if (result.status == Status::skip) result.reason = "there was nothing to compare";
  return result;
}

std::string Unchecked::text() const {
  return why.empty() ? what : fmt::format("{} ({})", what, why);
}

Unchecked not_checked(const std::string& what, const std::string& why) {
  return {what, why, Unchecked::Kind::no_evidence, fmt::format("{} not checked: {}", what, why)};
}

Unchecked not_verified(const std::string& what, const std::string& why) {
  return {what, why, Unchecked::Kind::below_bound, fmt::format("{} not verified: {}", what, why)};
}

std::optional<Unchecked> unchecked_in_stored(const std::string& warning) {
  for (const auto& [link, kind] :
       {std::pair{std::string_view(" not checked"), Unchecked::Kind::no_evidence},
        {" not verified", Unchecked::Kind::below_bound}}) {
    const size_t at = warning.find(link);
    const size_t rest = warning.find_first_not_of(": ", at + link.size());
    if (at != std::string::npos && rest != std::string::npos && warning.find(':') >= at)
      return Unchecked{warning.substr(0, at), warning.substr(rest), kind, warning};
  }
  return std::nullopt;
}

void add_once(const std::string& text, std::vector<std::string>& texts) {
  if (!text.empty() && std::find(texts.begin(), texts.end(), text) == texts.end())
    texts.push_back(text);
}

const CheckResult* Findings::find(std::string_view name) const {
  const auto found = std::ranges::find(checks, name, &CheckResult::name);
  return found == checks.end() ? nullptr : &*found;
}

CheckResult* Findings::find(std::string_view name) {
  const auto found = std::ranges::find(checks, name, &CheckResult::name);
  return found == checks.end() ? nullptr : &*found;
}

void Findings::add(Unchecked item) {
  if (!item.warning.empty()) warnings.push_back(item.warning);
  unchecked.push_back(std::move(item));
}

}  // namespace optbench::verify
