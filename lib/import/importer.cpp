#include "lib/import/importer.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <set>

#include "lib/core/io/user_json.h"
#include "lib/core/text.h"
#include "lib/import/argument_settings.h"
#include "lib/import/frameworks.h"
#include "lib/import/nested_settings.h"
#include "lib/import/shell/variables.h"
#include "lib/import/stand_ins.h"
#include "lib/import/yaml.h"

namespace optbench::importer {
namespace {

// A script's syntax tree takes many times the script's size.
constexpr size_t kMaxRecipeBytes = size_t{2} << 20;

struct Framework {
  const char* name;
  void (*draft)(Draft&);
};

Framework framework_of(const Settings& settings) {
  const auto has_any = [&](std::initializer_list<const char*> prefixes) {
    return std::ranges::any_of(prefixes,
                               [&](const char* prefix) { return settings.has_section(prefix); });
  };
  if (has_any({"model.optim."})) return {"NeMo 1", &draft_from_nemo_1};
  if (has_any({"optim.", "trainer.strategy."})) return {"NeMo 2", &draft_from_nemo_2};
  if (has_any({"zero_optimization", "optimizer.type", "optimizer.params.", "train_batch_size",
               "train_micro_batch_size_per_gpu", "fp16.", "bf16.", "bfloat16.",
               "gradient_clipping"}))
    return {"DeepSpeed", &draft_from_deepspeed};
  if (has_any({"optimizer.", "mixed_precision", "ddp.", "scheduler.", "train.train_iters"}))
    return {"Megatron-Bridge", &draft_from_bridge};
  throw InputError(
      "it is not a recipe that is known: it has no optimizer (Megatron-Bridge, DeepSpeed), optim "
      "(NeMo 2) or model.optim (NeMo 1). "
      "A suite file needs no --from");
}

// Collects the keys that are flags, such as --lr, at any depth, each followed by its value.
// NOLINTNEXTLINE(misc-no-recursion): the JSON and YAML readers limit the depth
void gather_arguments(const Json& value, std::vector<shell::Argument>& arguments) {
  const auto add = [&](const Json& word) {
    const std::string text = scalar_text(word);
    const bool is_open = text.find('$') != std::string::npos;
    arguments.push_back(
        {text, is_open ? fmt::format("{} cannot be worked out", quote(text)) : "", ""});
  };
  if (!value.is_object()) return;
  for (const auto& item : value.items()) {
    if (!item.key().starts_with("--")) {
      gather_arguments(item.value(), arguments);
    } else if (!item.value().is_structured()) {
      add(item.key());
      if (!item.value().is_null()) add(item.value());
    }
  }
}

Framework read_arguments(const std::vector<shell::Argument>& arguments, Draft& draft) {
  add_arguments(arguments, draft.settings, draft.notes);
  if (std::ranges::none_of(arguments, is_megatron_flag, &shell::Argument::text))
    throw InputError(
        "it has none of Megatron's flags, such as --lr. A file is read as YAML or JSON only if its "
        "name ends in .yaml, .yml or .json");
  return {"Megatron", &draft_from_megatron_arguments};
}

Framework read_settings(suite::ImportedRecipe& recipe, const std::string& text, Answers& answers,
                        Draft& draft) {
  const std::string suffix = lowercase(recipe.file.extension().string());
  if (suffix == ".py")
    throw InputError(
        "a Python recipe is never run; give the YAML that it saves, such as run_config.yaml");
  const bool is_yaml = suffix == ".yaml" || suffix == ".yml";
  if (!is_yaml && !suffix.starts_with(".json")) {
    shell::Launch launch =
        shell::find_launch(text, recipe.file.parent_path(), answers, &is_megatron_flag);
    recipe.inputs.insert(recipe.inputs.end(), launch.sourced.begin(), launch.sourced.end());
    draft.notes = std::move(launch.notes);
    return read_arguments(launch.arguments, draft);
  }
  const Json root = is_yaml ? parse_yaml(text) : parse_user_json(text, "not JSON");
  std::vector<shell::Argument> arguments;
  gather_arguments(root, arguments);
  for (const Json& words : root.is_array() ? root : Json::array()) {
    for (const std::string& word : shell::split_at_blanks(scalar_text(words)))
      arguments.push_back({word, "", ""});
  }
  if (!arguments.empty()) return read_arguments(arguments, draft);
  add_nested(root, answers, draft.settings);
  if (draft.settings.has_section("defaults"))
    draft.warnings.emplace_back("the recipe's Hydra defaults are other files, which are not read");
  return framework_of(draft.settings);
}

std::string question_about(const Unresolved& problem, const std::vector<std::string>& flags) {
  std::vector<std::string> ways;
  if (!problem.name.empty()) ways.push_back(fmt::format("--set {}=VALUE", printable(problem.name)));
  if (!flags.empty()) ways.push_back(fmt::format("{}", fmt::join(flags, " and ")));
  return fmt::format("{}{}{}", problem.what(), ways.empty() ? "" : ". Give ",
                     fmt::join(ways, ", or "));
}

// Values that depend on an open one have the same problem, and are not asked for. But one key may
// stand for two axes.
void require_resolved(const Draft& draft) {
  std::map<std::string, std::string> partners{{"lr_warmup_init", "min_lr"},
                                              {"exp_avg_dtype", "exp_avg_sq_dtype"}};
  for (const Algorithm algorithm : kAlgorithms) {
    const std::vector<FieldSpec>& fields = rule_of(algorithm).fields;
    for (size_t i = 1; i < fields.size(); ++i) {
      if (fields[i].key == fields[i - 1].key) partners[fields[i - 1].axis] = fields[i].axis;
    }
  }
  std::set<std::string> asked;
  std::vector<std::string> questions;
  for (const DraftValue& taken : draft.values) {
    if (!taken.problem || !asked.insert(taken.problem->what()).second) continue;
    std::vector<std::string> flags{suite::flag_of(taken.axis)};
    for (const DraftValue& other : draft.values) {
      if (partners.contains(taken.axis) && other.axis == partners.at(taken.axis) && other.problem &&
          std::string_view(other.problem->what()) == taken.problem->what())
        flags.push_back(suite::flag_of(other.axis));
    }
    questions.push_back(question_about(*taken.problem, flags));
  }
  if (!questions.empty()) throw InputError(fmt::format("{}", fmt::join(questions, "; ")));
}

void list_values(const Draft& draft, const std::set<std::string>& replaced,
                 suite::ImportedRecipe& recipe) {
  using Source = suite::ImportedValue::Source;
  std::set<std::string> used;
  for (const DraftValue& taken : draft.values) {
    const Source source = taken.keys.empty() ? Source::framework : Source::file;
    recipe.taken.push_back(
        {taken.axis, taken.value, taken.is_stand_in ? Source::stand_in : source, taken.keys});
    for (const std::string& key : taken.keys) used.insert(plain_key(key));
  }
  for (const std::string& key : draft.settings.keys()) {
    if (!used.contains(plain_key(key)))
      (replaced.contains(key) ? recipe.replaced : recipe.ignored).push_back(key);
  }
  recipe.notes = draft.notes;
  recipe.warnings = draft.warnings;
}

RecipeUse use_of(const suite::Request& request, const suite::AxisLists& flags) {
  const auto has_any = [&](const char* axis, const auto& picks) {
    return flags.contains(axis) && std::any_of(flags.at(axis).begin(), flags.at(axis).end(), picks);
  };
  const auto brings_model = [](const std::string& grads) {
    suite::CaseConfig config;
    suite::find_axis("grads")->domain.apply(config, grads);
    return !config.grads || !config.trace.empty();
  };
  const auto is_foreign = [](const std::string& subject) { return subject != "optbench"; };
  if (!request.suites.empty() || has_any("grads", brings_model) ||
      (has_any("subject", is_foreign) && !request.is_timed))
    return RecipeUse::settings_only;
  return request.is_timed ? RecipeUse::bench : RecipeUse::run;
}

suite::ImportedRecipe import_recipe(const std::filesystem::path& file,
                                    const std::vector<std::string>& answers,
                                    const suite::AxisLists& flags, RecipeUse use) {
  const std::string text = read_user_text(file, kMaxRecipeBytes);
  suite::ImportedRecipe recipe{.file = file, .framework = "", .inputs = {file}};
  Answers given(answers);
  Settings settings(given);
  Draft draft(settings, flags);
  try {
    const Framework framework = read_settings(recipe, text, given, draft);
    recipe.framework = framework.name;
    framework.draft(draft);
    settings.refuse_unknown(draft.closed_sections);
    given.require_all_used();
    fit_draft(use, draft);
    for (const DraftValue& taken : draft.values) {
      if (draft.is_flagged(taken.axis))
        settings.replaced.insert(taken.keys.begin(), taken.keys.end());
    }
    std::erase_if(draft.values,
                  [&](const DraftValue& taken) { return draft.is_flagged(taken.axis); });
    require_resolved(draft);
  } catch (const Unresolved& problem) {
    throw InputError(fmt::format("{}: {}", printable(file.string()), question_about(problem, {})));
  } catch (const InputError& error) {
    throw InputError(fmt::format("{}: {}", printable(file.string()), error.what()));
  }
  list_values(draft, settings.replaced, recipe);
  return recipe;
}

}  // namespace

suite::Request with_imported_recipe(suite::Request request, const RecipeSource& source,
                                    bool is_planned) {
  if (!source.file) return request;
  const suite::AxisLists flags = suite::parse_flags(request);
  request.recipe = import_recipe(*source.file, source.answers, flags,
                                 is_planned ? RecipeUse::plan : use_of(request, flags));
  return request;
}

}  // namespace optbench::importer
