#include "lib/report/terminal/recipe_report.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <array>
#include <span>

#include "lib/import/answers.h"
#include "lib/report/terminal/text_layout.h"

namespace optbench::report {
namespace {

using Source = suite::ImportedValue::Source;

std::string values_text(const suite::ImportedRecipe& recipe, Source source,
                        const std::string& lead) {
  std::vector<std::string> items;
  for (const suite::ImportedValue& taken : recipe.taken) {
    if (taken.source != source) continue;
    const bool is_plain =
        taken.keys.empty() ||
        (taken.keys.size() == 1 && importer::plain_key(taken.keys[0]).ends_with(taken.axis));
    items.push_back(fmt::format("{}={}{}", taken.axis, taken.value,
                                is_plain ? "" : fmt::format(" ({})", fmt::join(taken.keys, " "))));
  }
  return items.empty() ? "" : paragraph(lead, fmt::format("{}", fmt::join(items, ", ")));
}

std::string ignored_text(std::span<const std::string> keys) {
  constexpr size_t kMostShown = 60;
  const size_t shown = std::min(keys.size(), kMostShown);
  const std::string rest =
      keys.size() > shown ? fmt::format(", and {} more that the JSON lists", keys.size() - shown)
                          : "";
  return paragraph(
      "  Ignored:   ",
      keys.empty() ? "nothing" : fmt::format("{}{}", fmt::join(keys.first(shown), ", "), rest));
}

}  // namespace

std::string recipe_text(const suite::Selection& selection) {
  if (!selection.recipe) return "";
  const suite::ImportedRecipe& recipe = *selection.recipe;
  std::string text =
      paragraph("", fmt::format("From {}, read as {}'s:", recipe.file.string(), recipe.framework)) +
      values_text(recipe, Source::file, "  Took:      ") +
      values_text(recipe, Source::framework, "  Defaults:  ") +
      values_text(recipe, Source::stand_in, "  Stand-ins: ");
  if (!recipe.replaced.empty())
    text += paragraph("  Replaced:  ", fmt::format("{}", fmt::join(recipe.replaced, ", ")));
  text += ignored_text(recipe.ignored);
  for (const auto* list : {&recipe.notes, &recipe.warnings}) {
    for (const std::string& note : *list) text += paragraph("  Note:      ", note);
  }
  return text + "\n";
}

void add_recipe(const suite::Selection& selection, Document& into) {
  if (!selection.recipe) return;
  const suite::ImportedRecipe& recipe = *selection.recipe;
  constexpr std::array kSources{"file", "default", "stand-in"};
  Document taken = Document::array();
  for (const suite::ImportedValue& value : recipe.taken)
    taken.push_back({{"axis", value.axis},
                     {"value", value.value},
                     {"source", kSources.at(static_cast<size_t>(value.source))},
                     {"keys", value.keys}});
  into["from"] = {
      {"file", recipe.file.string()}, {"framework", recipe.framework}, {"taken", taken},
      {"replaced", recipe.replaced},  {"ignored", recipe.ignored},     {"notes", recipe.notes}};
}

}  // namespace optbench::report
