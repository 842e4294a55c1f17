#include "lib/suite/imported_recipe.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>

#include "lib/core/text.h"

namespace optbench::suite {

std::string ImportedRecipe::why_no_verdict(
    std::initializer_list<UnappliedSetting::Effect> irrelevant) const {
  constexpr size_t kMostNamed = 10;
  std::vector<std::string> keys;
  for (const UnappliedSetting& setting : unapplied) {
    if (!setting.is_allowed && std::ranges::count(irrelevant, setting.effect) == 0)
      keys.push_back(printable(
          setting.key.substr(std::min(setting.key.find_first_not_of('-'), setting.key.size()))));
  }
  if (keys.empty()) return "";
  const std::string count = counted(std::ssize(keys), "setting");
  keys.resize(std::min(keys.size(), kMostNamed));
  return fmt::format("{} of the recipe cannot be applied; to go without, add --allow {}", count,
                     fmt::join(keys, ","));
}

}  // namespace optbench::suite
