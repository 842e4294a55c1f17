#include "lib/import/unapplied.h"

#include <fmt/format.h>
#include <re2/re2.h>

#include <array>
#include <set>

#include "lib/import/draft.h"

namespace optbench::importer {
namespace {

// A regex for a key that has one of these words between its dots and underscores.
std::string with_word(const std::string& words) {
  return fmt::format(R"((?:[^.]*_)?(?:{})(?:[._].*)?)", words);
}

const KeyRules& rules_of_any_framework() {
  static const KeyRules rules{
      {R"(^hydra|^defaults\.(?:\d+\.)?(?:override hydra.*|.*tp_overlap.*))", kHarmless},
      {"^defaults", Effect::update, "", "_self_"},
      // Those that only save, load, log or time something.
      {"(?:no_)?(?:log|save|load|print|dump|profile|wandb)_[^.]*$", kHarmless},
      {with_word("trainable"), Effect::tensors, "frozen_params", "true"},
      {with_word("freeze|frozen|unfreeze|unfrozen|lora|qlora|peft|adapter"), Effect::tensors,
       "frozen_params"},
      // An lr or a decay of 0 for a part of the model is a setting, where a floor of 0 is none.
      {"[^.]*(?:min|end|init|start|warm|final)[^.]*_lr$", Effect::schedule},
      {"[^.]+_lr$", Effect::schedule, "", "false|none"},
      {"[^.]+_(?:weight_decay|wd)$", Effect::update, "", "false|none"},
      {with_word("lr|lrs|learning_rate|sched|scheduler|warmup|warm_up|cooldown"), Effect::schedule},
      {with_word(
           "optim|optimizer|opt|adam|adamw|momentum|betas|beta[123]|weight_decay|wd|mup|"
           "clip_grad|clip_norm|max_norm|grad_clip|grad_norm|gradient_clip(?:ping)?|loss_scale"),
       Effect::update}};
  return rules;
}

// The first row that matches, and the length of the key that it names.
std::pair<const KeyRule*, size_t> rule_for(const std::string& key,
                                           const std::vector<const KeyRules*>& tables) {
  for (const KeyRules* table : tables) {
    for (const KeyRule& rule : *table) {
      if (const std::optional<size_t> length = rule.match(key)) return {&rule, *length};
    }
  }
  return {nullptr, 0};
}

}  // namespace

KeyRule::KeyRule(const std::string& keys, std::optional<Effect> changes, std::string flag,
                 const std::string& usual)
    : effect(changes),
      axis(std::move(flag)),
      keys_(
          std::make_shared<RE2>(fmt::format(R"(((?:.*?\.)??(?:{}))(?:\..*)?)", keys), RE2::Latin1)),
      usual_(usual.empty() ? nullptr : std::make_shared<RE2>(usual, RE2::Latin1)) {}

std::optional<size_t> KeyRule::match(const std::string& key) const {
  std::string named;
  if (!RE2::FullMatch(key, *keys_, &named)) return std::nullopt;
  return named.size();
}

bool KeyRule::is_usual(const std::string& value) const {
  if (is_null(value)) return true;
  return usual_ ? RE2::FullMatch(lowercase(value), *usual_) : is_off(value);
}

std::string reason_of(Effect effect) {
  constexpr std::array kChanged{"the update", "the schedule", "which tensors are trained",
                                "the optimizer's state", "how ranks share the work"};
  return fmt::format("it changes {}", kChanged.at(static_cast<size_t>(effect)));
}

void find_unapplied(Draft& draft) {
  std::vector<const KeyRules*> tables = draft.key_rules;
  tables.push_back(&rules_of_any_framework());
  std::set<std::string> found;
  for (const Setting& setting : draft.settings.unread()) {
    const std::string key = plain_key(setting.key);
    const auto [rule, length] = rule_for(key, tables);
    if (rule == nullptr) continue;
    const std::optional<Effect> effect = rule->effect;
    if (!effect) continue;
    // A list's entries are one setting.
    std::string name = setting.key.substr(0, setting.key.size() - (key.size() - length));
    static const RE2 entry(R"(\.\d+(\..*)?$)", RE2::Latin1);
    RE2::Replace(&name, entry, "");
    const MaybeText answer = draft.settings.answers().for_key(plain_key(name));
    if (answer) draft.settings.replaced.insert(setting.key);
    const bool is_known = answer || setting.why_unknown.empty();
    if (is_known && rule->is_usual(answer.value_or(setting.value.value_or("null")))) continue;
    if (!found.insert(name).second) continue;
    draft.leave(name, *effect,
                name == "defaults" ? "it names other files, which are not read; give the whole "
                                     "configuration, which Hydra prints with --cfg job"
                                   : reason_of(*effect),
                rule->axis.empty() ? std::vector<std::string>{} : std::vector{rule->axis});
  }
}

void allow_unapplied(const std::vector<std::string>& names, Draft& draft) {
  std::vector<std::string> known;
  known.reserve(draft.unapplied.size());
  for (const suite::UnappliedSetting& setting : draft.unapplied)
    known.push_back(plain_key(setting.key));
  for (const std::string& list : names) {
    for (const std::string& name : split(list, ',')) {
      if (std::ranges::count(known, plain_key(name)) == 0)
        throw InputError(fmt::format("--allow: {} is not a setting that is left unapplied{}",
                                     quote(name),
                                     known.empty() ? "" : "; " + suggest(plain_key(name), known)));
      for (size_t index = 0; index < known.size(); ++index) {
        if (known[index] == plain_key(name)) draft.unapplied[index].is_allowed = true;
      }
    }
  }
}

}  // namespace optbench::importer
