// What the trainers that step a PyTorch optimizer have in common.
#include <fmt/format.h>
#include <re2/re2.h>

#include <algorithm>
#include <cmath>

#include "lib/import/frameworks.h"

namespace optbench::importer {
namespace {

struct PytorchOptimizer {
  std::string rule;
  std::string moments;  // their dtype, if it is not the weights'
  bool is_coupled = false;
};

// From a class such as bitsandbytes.optim.PagedAdamW8bit, or a name such as paged_adamw_8bit.
std::optional<PytorchOptimizer> pytorch_optimizer(const std::string& path) {
  std::string name = path.substr(path.rfind('.') + 1);
  std::erase(name, '_');
  static const RE2 known(
      "(?:ao)?(paged)?(adamw|adam|lion|sgd|adafactor)(?:torch(?:fused|xla|npufused)?|apexfused|bnb)"
      "?"
      "(8bit|32bit)?");
  std::string paged;
  std::string rule;
  std::string bits;
  if (!RE2::FullMatch(name, known, &paged, &rule, &bits)) return std::nullopt;
  // bitsandbytes and Adafactor keep fp32 state, whatever the weights are.
  const bool is_bitsandbytes = !paged.empty() || !bits.empty() || path.starts_with("bitsandbytes");
  std::string moments = is_bitsandbytes || rule == "adafactor" ? "fp32" : "";
  if (bits == "8bit") moments = "8bit";
  // These share only a name with Hugging Face's Adafactor, and with bitsandbytes' Lion.
  if ((rule == "adafactor" && path != rule) || (rule == "lion" && !is_bitsandbytes))
    return std::nullopt;
  return PytorchOptimizer{rule == "adamw" ? "adam" : rule, moments,
                          rule == "adam" && !is_bitsandbytes};
}

// The file's optimizer, unless it is not known or a flag puts another in its place.
PytorchOptimizer optimizer_in_force(Draft& draft) {
  if (draft.is_flagged("optimizer")) return {};
  return pytorch_optimizer(draft.settings.word("optimizer", "")).value_or(PytorchOptimizer{});
}

// A count that frameworks leave open with -1, 0 or null.
std::optional<int64_t> positive_count(Settings& settings, const std::string& field) {
  return settings.real(field).value_or(0) >= 1 ? settings.count(field) : std::nullopt;
}

// The warm-up's share of the run; 0 if the warm-up is given in steps, or there is none.
double warmup_share(Settings& settings) {
  const double steps = settings.real("lr_warmup_iters").value_or(0);
  if (steps >= 1) return 0;
  return steps > 0 ? steps : settings.real("lr_warmup_fraction").value_or(0);
}

}  // namespace

void take_pytorch_optimizer(Draft& draft) {
  Settings& settings = draft.settings;
  draft.take("optimizer", [&] {
    const std::string name = settings.word("optimizer", "");
    if (const auto known = pytorch_optimizer(name)) return known->rule;
    throw Unresolved(
        fmt::format("its optimizer {} is not one whose settings are read", quote(name)));
  });
  draft.take("lr", [&] {
    if (MaybeText lr = settings.text("lr")) return lr;
    throw Unresolved("it has no learning rate");
  });
  draft.take_field("weight_decay", "0");
  settings.assume("sgd_momentum", "0");
  for (const Algorithm algorithm : kPlainRules) {
    const RuleSpec& rule = rule_of(algorithm);
    for (const FieldSpec& field : rule.fields) {
      if (field.name != "decoupled_weight_decay")
        draft.take_field(field.axis, default_in("pytorch", field),
                         [&] { return draft.uses(rule.name); });
    }
  }
  draft.take("decoupled_weight_decay", [&]() -> MaybeText {
    if (!optimizer_in_force(draft).is_coupled || settings.flag("decoupled_weight_decay"))
      return std::nullopt;
    return "false";
  });
  draft.take_field("maximize");
  draft.take_field("decay_policy", "all");
  if (!draft.uses("adafactor") || draft.is_flagged("optimizer")) return;
  for (const auto& [axis, fixed] : {std::pair{"adafactor_form", "transformers"},
                                    {"adafactor_eps1", "1e-30"},
                                    {"adafactor_relative_step", "false"},
                                    {"adafactor_scale_parameter", "false"}})
    draft.take(axis, [value = fixed] { return value; });
}

void take_pytorch_clipping(Draft& draft) {
  draft.take("clip_grad", [&]() -> std::string {
    if (!draft.settings.is_on("clip_grad")) return "0";
    return number_text(std::max(0.0, draft.settings.real("clip_grad").value_or(0)));
  });
}

void take_pytorch_schedule(Draft& draft, bool rounds_up) {
  Settings& settings = draft.settings;
  draft.take_field("lr_decay_style", "constant");
  for (const char* field : {"min_lr", "min_lr_ratio", "lr_warmup_fraction", "train_iters"})
    settings.is_on(field);
  const auto decays = [&] { return draft.value_of("lr_decay_style") != "constant"; };
  draft.take("min_lr", [&]() -> MaybeText {
    if (!decays()) return std::nullopt;
    const double ratio = settings.real("min_lr_ratio").value_or(0);
    if (ratio == 0) return settings.text("min_lr");
    return number_text(ratio * parse_real(draft.value_of("lr")).value_or(0));
  });
  draft.take("lr_warmup_iters", [&]() -> MaybeText {
    const double share = warmup_share(settings);
    if (share == 0) return text_of(positive_count(settings, "lr_warmup_iters"));
    const std::optional<int64_t> total = positive_count(settings, "train_iters");
    if (!total) return std::nullopt;
    const double steps = share * static_cast<double>(*total);
    return text_of(std::optional(rounds_up ? std::ceil(steps) : std::floor(steps)));
  });
  draft.take("lr_warmup_fraction", [&]() -> MaybeText {
    if (draft.is_flagged("lr_warmup_iters")) return std::nullopt;
    const double share = warmup_share(settings);
    if (share == 0 || positive_count(settings, "train_iters")) return std::nullopt;
    return number_text(share);
  });
  draft.take("lr_decay_iters", [&]() -> MaybeText {
    if (!decays()) return std::nullopt;
    const int64_t warmup = draft.count_of("lr_warmup_iters");
    // A run that ends within its warm-up never sees the decay.
    if (const auto total = positive_count(settings, "train_iters"))
      return std::to_string(std::max(*total, warmup + 1));
    if (warmup > 0)
      throw Unresolved("it has a warm-up, and does not say how many steps the run has",
                       "train_iters");
    draft.notes.emplace_back(
        "its number of steps depends on the data, so the schedule spans this run; --set "
        "train_iters=N gives the job's");
    return std::nullopt;
  });
  draft.take_field("lr_wsd_decay_iters");
  draft.take_field("lr_wsd_decay_style", {},
                   [&] { return draft.value_of("lr_decay_style") == "wsd"; });
}

void take_pytorch_formats(Draft& draft) {
  Settings& settings = draft.settings;
  draft.take_field("params_dtype", "fp32");
  draft.take_field("main_params_dtype", "none",
                   [&] { return draft.value_of("params_dtype") != "fp32"; });
  // PyTorch makes the gradient and the state in the dtype of the tensor that it updates.
  const auto updated_dtype = [&]() -> std::string {
    return draft.value_of("main_params_dtype") == "none" ? draft.value_of("params_dtype") : "fp32";
  };
  draft.take("main_grads_dtype", updated_dtype);
  for (const char* axis : {"exp_avg_dtype", "exp_avg_sq_dtype"})
    draft.take(axis, [&] {
      const std::string own = optimizer_in_force(draft).moments;
      if (own.empty()) settings.used_keys();  // forgets the optimizer's name, which had no say
      return own.empty() ? updated_dtype() : own;
    });
  // These are GradScaler's.
  draft.take("loss_scale",
             [&] { return settings.flag("scales_loss") ? MaybeText("dynamic") : std::nullopt; });
  const auto is_dynamic = [&] { return draft.value_of("loss_scale") == "dynamic"; };
  draft.take_field("initial_loss_scale", "65536", is_dynamic);
  draft.take_field("loss_scale_window", "2000", is_dynamic);
  draft.take_field("hysteresis", "1", is_dynamic);
}

}  // namespace optbench::importer
