#include "lib/report/terminal/recipe_report.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <array>
#include <span>

#include "lib/core/text.h"
#include "lib/import/answers.h"
#include "lib/report/terminal/text_layout.h"

namespace optbench::report {
namespace {

using Source = suite::ImportedValue::Source;

std::string values_text(const suite::ImportedRecipe& recipe, Source source, const std::string& lead,
                        std::string_view ending = "") {
  std::vector<std::string> items;
  for (const suite::ImportedValue& taken : recipe.taken) {
    if (taken.source != source) continue;
    const bool is_plain =
        taken.keys.empty() ||
        (taken.keys.size() == 1 && importer::plain_key(taken.keys[0]).ends_with(taken.axis));
    items.push_back(fmt::format("{}={}{}", taken.axis, taken.value,
                                is_plain ? "" : fmt::format(" ({})", fmt::join(taken.keys, " "))));
  }
  return items.empty() ? "" : paragraph(lead, fmt::format("{}{}", fmt::join(items, ", "), ending));
}

std::string unapplied_text(const suite::ImportedRecipe& recipe) {
  constexpr size_t kMostShown = 20;
  std::string text;
  for (const suite::UnappliedSetting& setting :
       std::span(recipe.unapplied).first(std::min(recipe.unapplied.size(), kMostShown))) {
    std::vector<std::string> flags;
    flags.reserve(setting.axes.size());
    for (const std::string& axis : setting.axes) flags.push_back(suite::flag_of(axis));
    const std::string way = flags.empty() || setting.is_allowed
                                ? ""
                                : fmt::format(". Give {} in its place", fmt::join(flags, " and "));
    text += paragraph(setting.is_allowed ? "  Allowed:   " : "  Unapplied: ",
                      fmt::format("{}: {}{}", setting.key, setting.reason, way));
  }
  return text;
}

}  // namespace

std::string recipe_text(const suite::Selection& selection) {
  if (!selection.recipe) return "";
  const suite::ImportedRecipe& recipe = *selection.recipe;
  const char* owner = recipe.framework.starts_with("a ") ? "" : "'s";
  std::string text =
      paragraph("", fmt::format("From {}, read as {}{}:", recipe.file.string(), recipe.framework,
                                owner)) +
      values_text(recipe, Source::file, "  Took:      ") +
      values_text(recipe, Source::framework, "  Defaults:  ", " (the framework's own)") +
      values_text(recipe, Source::stand_in, "  Stand-ins: ", " (in place of the job's)");
  if (!recipe.replaced.empty())
    text += paragraph("  Replaced:  ", fmt::format("{} (by a stand-in or by your flags)",
                                                   fmt::join(recipe.replaced, ", ")));
  if (!recipe.ignored.empty())
    text += paragraph("  Ignored:   ",
                      fmt::format("{} with no bearing on the optimizer; the JSON lists them",
                                  counted(std::ssize(recipe.ignored), "key")));
  text += unapplied_text(recipe);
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
  Document unapplied = Document::array();
  for (const suite::UnappliedSetting& setting : recipe.unapplied)
    unapplied.push_back(
        {{"key", setting.key}, {"reason", setting.reason}, {"allowed", setting.is_allowed}});
  into["from"] = {
      {"file", recipe.file.string()}, {"framework", recipe.framework}, {"taken", taken},
      {"replaced", recipe.replaced},  {"ignored", recipe.ignored},     {"notes", recipe.notes},
      {"unapplied", unapplied}};
}

}  // namespace optbench::report
