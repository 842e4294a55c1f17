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
#include "lib/import/recorded_job.h"
#include "lib/import/shell/variables.h"
#include "lib/import/stand_ins.h"
#include "lib/import/toml.h"
#include "lib/import/yaml.h"

namespace optbench::importer {
namespace {

// A script's syntax tree takes many times the script's size.
constexpr size_t kMaxRecipeBytes = size_t{2} << 20;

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

// Whether the arguments are for one of Megatron's own programs, or for none that they name.
bool names_no_other_program(const std::vector<shell::Argument>& arguments) {
  const auto program = std::ranges::find_if(
      arguments, [](const shell::Argument& word) { return word.text.ends_with(".py"); });
  if (program == arguments.end()) return arguments.front().text.starts_with("--");
  return program->text.substr(program->text.rfind('/') + 1).starts_with("pretrain_");
}

const Framework& read_arguments(const std::vector<shell::Argument>& arguments, bool is_ordered,
                                const RecipeSource& source, Draft& draft) {
  add_arguments(arguments, is_ordered, draft.settings, draft.notes);
  if (std::ranges::none_of(arguments, is_training_flag, &shell::Argument::text))
    throw InputError(
        "it has none of a trainer's flags, such as --lr. A file is read as YAML, JSON or TOML only "
        "if its name ends in .yaml, .yml, .json or .toml");
  if (source.framework) return framework_named(*source.framework);
  return framework_of(draft.settings, Syntax::arguments, names_no_other_program(arguments));
}

// Megatron's tests keep a job's flags or keys under MODEL_ARGS, and those of a restart beside it.
Json first_run_of(Json root, Draft& draft) {
  if (!root.is_object() || !root.contains("MODEL_ARGS")) return root;
  if (root.contains("MODEL_ARGS_2"))
    draft.notes.emplace_back("it has several runs, and the first, MODEL_ARGS, is read");
  return std::move(root["MODEL_ARGS"]);
}

const Framework& read_document(const Json& root, Syntax syntax, const RecipeSource& source,
                               Draft& draft) {
  std::vector<shell::Argument> arguments;
  gather_arguments(root, arguments);
  for (const Json& words : root.is_array() ? root : Json::array()) {
    for (const std::string& word : shell::split_at_blanks(scalar_text(words)))
      arguments.push_back({word, "", ""});
  }
  if (!arguments.empty()) return read_arguments(arguments, root.is_array(), source, draft);
  add_nested(root, draft.settings.answers(), draft.settings);
  if (source.framework) return framework_named(*source.framework);
  return framework_of(draft.settings, syntax, /*is_bare_list=*/false);
}

const Framework& read_settings(const std::filesystem::path& file, const std::string& text,
                               const RecipeSource& source, Draft& draft) {
  const std::string suffix = lowercase(file.extension().string());
  if (suffix == ".py")
    throw InputError(
        "a Python recipe is never run. Record the job with optbench watch --trace DIR, and give "
        "--from DIR; or give its checkpoint, or the YAML that it saves");
  if (suffix == ".toml") return read_document(parse_toml(text), Syntax::toml, source, draft);
  const bool is_yaml = suffix == ".yaml" || suffix == ".yml";
  if (!is_yaml && !suffix.starts_with(".json")) {
    shell::Launch launch =
        shell::find_launch(text, file.parent_path(), draft.settings.answers(), &is_training_flag);
    draft.inputs.insert(draft.inputs.end(), launch.sourced.begin(), launch.sourced.end());
    draft.notes = std::move(launch.notes);
    return read_arguments(launch.arguments, /*is_ordered=*/true, source, draft);
  }
  std::vector<std::string> repeats;
  const Json root =
      first_run_of(is_yaml ? parse_yaml(text, repeats) : parse_user_json(text, "not JSON"), draft);
  const Framework& framework = read_document(root, Syntax::yaml_or_json, source, draft);
  if (repeats.empty()) return framework;
  if (!framework.takes_repeated_keys)
    throw InputError(fmt::format("{}, which {} refuses", repeats.front(), framework.name));
  draft.notes.push_back(
      fmt::format("{}; of each such key, the last value counts", repeats.front()));
  return framework;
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

// Takes out the unapplied settings that flags or stand-ins have replaced. Gives the plain key of
// each that there was, and whether it was replaced.
std::map<std::string, bool> drop_replaced_settings(Draft& draft, RecipeUse use, bool has_layout) {
  std::map<std::string, bool> all;
  const auto is_given = [&](const std::string& axis) {
    return draft.is_flagged(axis) || (axis == "model" && use != RecipeUse::plan);
  };
  std::erase_if(draft.unapplied, [&](const suite::UnappliedSetting& setting) {
    return all[plain_key(setting.key)] =
               (setting.effect == Effect::layout && !has_layout) ||
               (!setting.axes.empty() && std::ranges::all_of(setting.axes, is_given));
  });
  return all;
}

void list_values(const Draft& draft, const std::map<std::string, bool>& unapplied,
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
    // The key itself may be unapplied, or the section or list that it is in.
    std::string part = plain_key(key);
    if (used.contains(part)) continue;
    while (!unapplied.contains(part) && part.find('.') != std::string::npos)
      part.resize(part.rfind('.'));
    const auto found = unapplied.find(part);
    if (found != unapplied.end() && !found->second) continue;
    const bool is_replaced = found != unapplied.end() || draft.settings.replaced.contains(key);
    (is_replaced ? recipe.replaced : recipe.ignored).push_back(key);
  }
  recipe.notes = draft.notes;
  recipe.warnings = draft.warnings;
  recipe.unapplied = draft.unapplied;
  recipe.inputs = draft.inputs;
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

suite::ImportedRecipe import_recipe(const std::filesystem::path& file, const RecipeSource& source,
                                    const std::string& python, const suite::AxisLists& flags,
                                    RecipeUse use) {
  const bool is_recorded = is_recorded_job(file);
  const std::string text = is_recorded ? "" : read_user_text(file, kMaxRecipeBytes);
  suite::ImportedRecipe recipe{.file = file, .framework = ""};
  Answers given(source.answers);
  Settings settings(given);
  Draft draft(settings, flags);
  draft.inputs = {file};
  try {
    if (is_recorded) {
      recipe.framework = draft_from_recorded_job(file, python, draft);
    } else {
      const Framework& framework = read_settings(file, text, source, draft);
      recipe.framework = framework.name;
      framework.draft(draft);
    }
    settings.refuse_unknown(draft.closed_sections);
    find_unapplied(draft);
    given.require_all_used();
    const bool has_layout = fit_draft(use, draft);
    for (const suite::Axis& axis : suite::axes()) {
      if (draft.is_flagged(axis.name)) draft.drop(axis.name);
    }
    require_resolved(draft);
    allow_unapplied(source.allowed, draft);
    const std::map<std::string, bool> unapplied = drop_replaced_settings(draft, use, has_layout);
    list_values(draft, unapplied, recipe);
  } catch (const Unresolved& problem) {
    throw InputError(fmt::format("{}: {}", printable(file.string()), question_about(problem, {})));
  } catch (const InputError& error) {
    throw InputError(fmt::format("{}: {}", printable(file.string()), error.what()));
  }
  return recipe;
}

}  // namespace

suite::Request with_imported_recipe(suite::Request request, const RecipeSource& source,
                                    bool is_planned) {
  if (!source.file) return request;
  const suite::AxisLists flags = suite::parse_flags(request);
  request.recipe = import_recipe(*source.file, source, request.python, flags,
                                 is_planned ? RecipeUse::plan : use_of(request, flags));
  return request;
}

}  // namespace optbench::importer
