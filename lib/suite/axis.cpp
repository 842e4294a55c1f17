#include "lib/suite/axis.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <filesystem>

#include "lib/core/errors.h"
#include "lib/core/text.h"

namespace optbench::suite {

const Axis* find_axis(const std::string& name) {
  std::string key = lowercase(name);
  std::replace(key.begin(), key.end(), '-', '_');
  for (const Axis& axis : axes()) {
    if (axis.name == key ||
        std::find(axis.aliases.begin(), axis.aliases.end(), key) != axis.aliases.end()) {
      return &axis;
    }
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
  std::replace(flag.begin(), flag.end(), '_', '-');
  return flag;
}

std::vector<std::string> parse_values(const Axis& axis, const std::vector<std::string>& items) {
  if (items.empty()) throw InputError("the list is empty; it takes " + axis.domain.description);
  if (!axis.domain.multiplies)
    return {axis.domain.canonical(fmt::format("{}", fmt::join(items, ",")))};
  std::vector<std::string> values;
  for (const std::string& item : items) {
    std::error_code ignored;
    const bool is_path =
        (axis.name == "model" || axis.name == "grads") && std::filesystem::exists(item, ignored);
    for (const std::string& part : is_path ? std::vector{item} : split(item, ',')) {
      std::string value = axis.domain.canonical(part);
      if (std::find(values.begin(), values.end(), value) == values.end())
        values.push_back(std::move(value));
    }
  }
  return values;
}

}  // namespace optbench::suite
