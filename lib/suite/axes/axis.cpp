#include "lib/suite/axes/axis.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <filesystem>
#include <set>

#include "lib/core/errors.h"
#include "lib/core/text.h"
#include "lib/suite/axes/comma_lists.h"

namespace optbench::suite {

const Axis* find_axis(const std::string& name) {
  std::string key = lowercase(name);
  std::ranges::replace(key, '-', '_');
  for (const Axis& axis : axes()) {
    if (axis.name == key || std::ranges::count(axis.aliases, key) > 0) return &axis;
  }
  return nullptr;
}

std::vector<std::string> axis_names() {
  std::vector<std::string> names;
  for (const Axis& axis : axes()) names.push_back(axis.name);
  return names;
}

std::string flag_of(const std::string& name) {
  std::string flag = "--" + name;
  std::ranges::replace(flag, '_', '-');
  return flag;
}

std::vector<std::string> parse_values(const Axis& axis, const std::vector<std::string>& items) {
  if (items.empty()) throw InputError("the list is empty; it takes " + axis.domain.description);
  const auto canonical = [&](const std::string& text) {
    constexpr size_t kLongestValue = 16'384;
    if (text.size() > kLongestValue)
      throw InputError(
          fmt::format("{} has more than {} characters", quote(text), with_commas(kLongestValue)));
    return axis.domain.canonical(text);
  };
  for (const std::string& item : items) require_plain_list(axis, item);
  if (!axis.domain.multiplies) return {canonical(fmt::format("{}", fmt::join(items, ",")))};
  std::vector<std::string> values;
  std::set<std::string> seen;
  for (const std::string& item : items) {
    std::error_code ignored;
    const bool is_path =
        (axis.name == "model" || axis.name == "grads") && std::filesystem::exists(item, ignored);
    for (const std::string& part : is_path ? std::vector{item} : split(item, ',')) {
      std::string value = canonical(part);
      if (seen.insert(value).second) values.push_back(std::move(value));
      if (values.size() > kMaxCases)
        throw InputError(fmt::format("it has more than {} values", with_commas(kMaxCases)));
    }
  }
  return values;
}

}  // namespace optbench::suite
