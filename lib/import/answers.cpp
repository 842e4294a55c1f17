#include "lib/import/answers.h"

#include <fmt/format.h>

#include <algorithm>

#include "lib/core/errors.h"
#include "lib/core/text.h"

namespace optbench::importer {

std::string plain_key(std::string_view key) {
  std::string plain =
      lowercase(trimmed(key.substr(std::min(key.find_first_not_of('-'), key.size()))));
  std::ranges::replace(plain, '-', '_');
  return plain;
}

Answers::Answers(const std::vector<std::string>& assignments) {
  for (const std::string& text : assignments) {
    const size_t equals = text.find('=');
    const size_t start = text.starts_with('$') ? 1 : 0;
    if (equals == std::string::npos || equals == start || printable(text) != text)
      throw InputError(fmt::format("--set: {} is not NAME=VALUE", quote(text)));
    if (!values_.emplace(text.substr(start, equals - start), text.substr(equals + 1)).second)
      throw InputError(fmt::format("--set: {} is given twice", quote(text.substr(0, equals))));
  }
}

std::optional<std::string> Answers::for_variable(const std::string& name) {
  if (values_.empty()) return std::nullopt;
  asked_variables_.insert(name);
  const auto found = values_.find(name);
  return found == values_.end() ? std::nullopt : std::optional(found->second);
}

std::optional<std::string> Answers::for_key(const std::string& key) {
  asked_keys_.insert(key);
  for (const auto& [name, value] : values_) {
    if (plain_key(name) == key && !asked_variables_.contains(name)) return value;
  }
  return std::nullopt;
}

void Answers::require_all_used() const {
  for (const auto& entry : values_) {
    const std::string& name = entry.first;
    if (asked_variables_.contains(name) || asked_keys_.contains(plain_key(name))) continue;
    std::vector<std::string> known(asked_variables_.begin(), asked_variables_.end());
    known.insert(known.end(), asked_keys_.begin(), asked_keys_.end());
    const std::optional<std::string> near = nearest(name, known);
    throw InputError(fmt::format("--set: {} is no variable that it uses, and no key that is read{}",
                                 quote(name),
                                 near ? fmt::format("; did you mean {}?", quote(*near)) : ""));
  }
}

}  // namespace optbench::importer
