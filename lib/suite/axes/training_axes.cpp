// The axes that say what the optimizer does.
#include <fmt/format.h>

#include <algorithm>

#include "lib/suite/axes/axis_sections.h"
#include "lib/suite/axes/list_domains.h"

namespace optbench::suite {
namespace {

bool with_cycles(const CaseConfig& c) { return c.schedule.schedule.is_cyclic(); }
bool with_wsd(const CaseConfig& c) { return c.schedule.schedule.style == LrStyle::wsd; }
bool with_decay(const CaseConfig& c) {
  return c.schedule.schedule.style != LrStyle::constant && !with_cycles(c);
}
bool with_dynamic_scale(const CaseConfig& c) { return c.loss_scaling.dynamic; }

Domain steps_domain(uint64_t least, int64_t Schedule::*field, const std::string& zero_word = "") {
  return count_domain(
      least, 1'000'000'000'000,
      [field](CaseConfig& c, uint64_t v) { c.schedule.schedule.*field = static_cast<int64_t>(v); },
      zero_word);
}

Domain cycle_domain(bool whole, std::vector<double> ScheduleRequest::*field) {
  return numbers_domain(
      whole, [field](CaseConfig& c, std::vector<double> v) { c.schedule.*field = std::move(v); });
}

Domain patterns_at(Patterns CaseConfig::*field) {
  return patterns_domain([field](CaseConfig& c, Patterns v) { c.*field = std::move(v); });
}

Axis optimizer_axis() {
  std::vector<std::pair<std::string, Algorithm>> choices;
  Spellings spellings;
  std::string help = "the update rule";
  for (const Algorithm algorithm : kAlgorithms) {
    const RuleSpec& rule = rule_of(algorithm);
    choices.emplace_back(rule.name, algorithm);
    for (const std::string& spelling : rule.spellings) {
      spellings[spelling] = rule.name;
      help += fmt::format("; {} is accepted for {}", spelling, rule.name);
    }
  }
  return {
      "optimizer", "optimizer", choices.front().first, help,
      choice_domain<Algorithm>(
          choices, [](CaseConfig& c, Algorithm v) { c.hyperparameters.algorithm = v; }, spellings)};
}

Axis field_axis(Algorithm algorithm, const FieldSpec& field) {
  // Rules share places such as beta1, and there the value of the case's own rule must win.
  const auto set = [algorithm, &field](CaseConfig& c, double v) {
    const std::vector<FieldSpec>& own = rule_of(c.hyperparameters).fields;
    if (c.hyperparameters.algorithm == algorithm ||
        std::ranges::count(own, field.place, &FieldSpec::place) == 0)
      field.set(c.hyperparameters, v);
  };
  Domain domain =
      field.range == FieldSpec::Range::fraction ? fraction_domain(set) : non_negative_domain(set);
  if (field.range == FieldSpec::Range::flag) domain = boolean_domain(set);
  return {field.axis,   field.label, field.text_of(field.fallback),
          field.help,   domain,      [algorithm](const CaseConfig& c) { return c.uses(algorithm); },
          field.aliases};
}

Domain loss_scale_domain() {
  const Domain constant =
      non_negative_domain([](CaseConfig& c, double v) { c.loss_scaling.scale = v; });
  return or_word(
      "none", or_word("dynamic", constant, [](CaseConfig& c) { c.loss_scaling.dynamic = true; }));
}

}  // namespace

std::vector<Axis> optimizer_axes() {
  std::vector<Axis> all{
      optimizer_axis(),
      {"lr",
       "lr",
       "0.001",
       "learning rate; under a schedule, its peak",
       non_negative_domain([](CaseConfig& c, double v) { c.hyperparameters.lr = v; }),
       nullptr,
       {"learning_rate"}},
      {"weight_decay", "decay", "0.01", "weight decay",
       non_negative_domain([](CaseConfig& c, double v) { c.hyperparameters.weight_decay = v; })},
      {"clip_grad", "clip", "1", "largest global gradient norm; 0 is off",
       non_negative_domain([](CaseConfig& c, double v) { c.clip_grad = v; })},
      {"maximize", "maximize", "false", "negate the gradient",
       boolean_domain([](CaseConfig& c, bool v) { c.hyperparameters.maximize = v; })},
  };
  for (const Algorithm algorithm : kAlgorithms) {
    for (const FieldSpec& field : rule_of(algorithm).fields)
      all.push_back(field_axis(algorithm, field));
  }
  all.push_back({"sgd_params", "sgd", "none",
                 "tensors for a second optimizer, SGD, chained to the first",
                 patterns_at(&CaseConfig::sgd_params)});
  return all;
}

std::vector<Axis> group_axes() {
  return {
      {"decay_policy", "policy", "megatron", "which tensors are decayed",
       choice_domain<DecayPolicy>({{"megatron", DecayPolicy::megatron},
                                   {"all", DecayPolicy::all},
                                   {"matrices", DecayPolicy::matrices},
                                   {"names", DecayPolicy::names}},
                                  [](CaseConfig& c, DecayPolicy v) { c.rules.decay_policy = v; }),
       [](const CaseConfig& c) { return c.no_weight_decay_cond.empty(); }},
      {"no_decay_names", "no_decay",
       "bias,layer_norm.weight,layernorm.weight,norm.weight,ln_f.weight",
       "what the names policy exempts", names_domain([](CaseConfig& c, std::vector<std::string> v) {
         c.rules.no_decay_names = std::move(v);
       }),
       [](const CaseConfig& c) { return c.rules.decay_policy == DecayPolicy::names; }},
      {"no_weight_decay_cond", "exempt", "none", "tensors with no decay, in place of the policy",
       patterns_at(&CaseConfig::no_weight_decay_cond)},
      {"scale_lr_cond", "scaled", "none", "tensors that take --lr-mult",
       patterns_at(&CaseConfig::scale_lr_cond)},
      {"lr_mult", "lr_mult", "1", "a factor on those tensors' scheduled lr",
       non_negative_domain([](CaseConfig& c, double v) { c.rules.lr_mult = v; }),
       [](const CaseConfig& c) { return !c.scale_lr_cond.empty(); }},
      {"decoupled_lr", "embed_lr", "none", "lr of the embedding and output weights",
       or_word("none",
               non_negative_domain([](CaseConfig& c, double v) { c.rules.decoupled_lr = v; }))},
      {"decoupled_min_lr", "embed_min", "none", "their least lr, if not --min-lr",
       or_word("none",
               non_negative_domain([](CaseConfig& c, double v) { c.rules.decoupled_min_lr = v; })),
       [](const CaseConfig& c) { return c.rules.decoupled_lr && with_decay(c); }},
      {"lr_overrides", "overrides", "none", "lr by name; the first match wins",
       overrides_domain(
           [](CaseConfig& c, std::vector<LrOverride> v) { c.rules.lr_overrides = std::move(v); })},
      {"frozen_params", "frozen", "none", "tensors that are not trained",
       patterns_at(&CaseConfig::frozen_params)},
      {"group_by_dtype", "by_dtype", "false", "also split groups by dtype and mesh",
       boolean_domain([](CaseConfig& c, bool v) { c.rules.split_by_dtype_and_mesh = v; })},
  };
}

std::vector<Axis> schedule_axes() {
  using R = ScheduleRequest;
  return {
      {"lr_decay_style", "style", "constant", "the shape of the lr after its warm-up",
       choice_domain<LrStyle>({{"constant", LrStyle::constant},
                               {"linear", LrStyle::linear},
                               {"cosine", LrStyle::cosine},
                               {"inverse-square-root", LrStyle::inverse_square_root},
                               {"wsd", LrStyle::wsd},
                               {"lambda-linear", LrStyle::lambda_linear},
                               {"lambda-cosine", LrStyle::lambda_cosine}},
                              [](CaseConfig& c, LrStyle v) { c.schedule.schedule.style = v; },
                              {{"inverse_square_root", "inverse-square-root"},
                               {"lambdalinear", "lambda-linear"},
                               {"lambdawarmupcosine", "lambda-cosine"}})},
      {"min_lr", "min_lr", "0", "where the decay ends",
       non_negative_domain([](CaseConfig& c, double v) { c.min_lr = v; }), &with_decay},
      {"lr_warmup_iters", "warmup", "0", "steps of linear warm-up",
       steps_domain(0, &Schedule::warmup_steps)},
      {"lr_warmup_fraction", "warm_share", "none", "or as a share of --lr-decay-iters",
       or_word("none",
               fraction_domain([](CaseConfig& c, double v) { c.schedule.warmup_fraction = v; }))},
      {"lr_warmup_init", "init", "0", "lr at the start of the warm-up",
       non_negative_domain([](CaseConfig& c, double v) { c.schedule.schedule.warmup_init = v; }),
       [](const CaseConfig& c) {
         return c.schedule.schedule.warmup_steps > 0 || c.schedule.warmup_fraction;
       }},
      {"lr_decay_iters", "decay_end", "auto",
       "the step at which the decay ends; auto is the run's last",
       steps_domain(1, &Schedule::decay_steps, "auto"),
       [](const CaseConfig& c) { return with_decay(c) || c.schedule.warmup_fraction; }},
      {"lr_wsd_decay_iters", "wsd_steps", "auto", "length of WSD's final decay; auto is a fifth",
       steps_domain(1, &Schedule::wsd_steps, "auto"), &with_wsd},
      {"lr_wsd_decay_style", "wsd", "exponential", "its shape",
       choice_domain<WsdStyle>(
           {{"exponential", WsdStyle::exponential},
            {"linear", WsdStyle::linear},
            {"cosine", WsdStyle::cosine},
            {"minus_sqrt", WsdStyle::minus_sqrt}},
           [](CaseConfig& c, WsdStyle v) { c.schedule.schedule.wsd_style = v; }),
       &with_wsd},
      {"cycle_lengths", "cycles", "10000000000000", "steps in each cycle of a lambda schedule",
       cycle_domain(true, &R::cycle_lengths), &with_cycles},
      {"warm_up_steps", "warm_up", "1000", "of which warm-up",
       cycle_domain(true, &R::cycle_warm_ups), &with_cycles},
      {"f_start", "f_start", "1e-06", "factor on the lr at a cycle's start",
       cycle_domain(false, &R::cycle_starts), &with_cycles},
      {"f_max", "f_max", "1", "after its warm-up", cycle_domain(false, &R::cycle_maxima),
       &with_cycles},
      {"f_min", "f_min", "1", "at its end", cycle_domain(false, &R::cycle_minima), &with_cycles},
      {"start_weight_decay", "wd_start", "none",
       "weight decay at the first step, if not --weight-decay",
       or_word("none", non_negative_domain(
                           [](CaseConfig& c, double v) { c.schedule.start_weight_decay = v; }))},
      {"end_weight_decay", "wd_end", "none", "and at the end of the run",
       or_word("none", non_negative_domain(
                           [](CaseConfig& c, double v) { c.schedule.end_weight_decay = v; }))},
      {"weight_decay_incr_style", "wd_style", "constant", "the shape between them",
       choice_domain<WeightDecayStyle>(
           {{"constant", WeightDecayStyle::constant},
            {"linear", WeightDecayStyle::linear},
            {"cosine", WeightDecayStyle::cosine}},
           [](CaseConfig& c, WeightDecayStyle v) { c.schedule.weight_decay_style = v; }),
       [](const CaseConfig& c) {
         return c.schedule.start_weight_decay || c.schedule.end_weight_decay;
       }},
  };
}

std::vector<Axis> step_axes() {
  using subject::Reload;
  return {
      {"loss_scale", "scale", "none",
       "what the gradients are multiplied by before they are narrowed", loss_scale_domain()},
      {"initial_loss_scale", "first_scale", "4294967296", "where a dynamic scale starts",
       non_negative_domain([](CaseConfig& c, double v) { c.initial_loss_scale = v; }),
       &with_dynamic_scale},
      {"min_loss_scale", "min_scale", "1", "its floor",
       non_negative_domain([](CaseConfig& c, double v) { c.loss_scaling.min_scale = v; }),
       &with_dynamic_scale},
      {"loss_scale_window", "window", "1000", "clean steps after which it doubles",
       count_domain(
           1, 1'000'000'000,
           [](CaseConfig& c, uint64_t v) { c.loss_scaling.window = static_cast<int64_t>(v); }),
       &with_dynamic_scale},
      {"hysteresis", "hysteresis", "2", "overflows after which it starts to halve",
       count_domain(
           1, 1'000'000'000,
           [](CaseConfig& c, uint64_t v) { c.loss_scaling.hysteresis = static_cast<int64_t>(v); }),
       &with_dynamic_scale},
      {"missing_grads", "missing", "none", "tensors that get no gradient on one step in three",
       patterns_at(&CaseConfig::missing_grads)},
      {"zero_grad", "zero_grad", "set_to_none",
       "with zeros, a missing gradient is zero and still updates",
       choice_domain<bool>({{"set_to_none", true}, {"zeros", false}},
                           [](CaseConfig& c, bool v) { c.set_to_none = v; })},
      {"reload_model_params", "reload", "none",
       "start from other weights, then reload the right ones from here",
       choice_domain<Reload>(
           {{"none", Reload::none}, {"model", Reload::model}, {"state_dict", Reload::state_dict}},
           [](CaseConfig& c, Reload v) { c.reload = v; })},
      {"checkpoint", "via", "auto", "what resume goes through; auto is a file, up to 2^24 elements",
       choice_domain<CheckpointKind>({{"auto", CheckpointKind::automatic},
                                      {"none", CheckpointKind::none},
                                      {"file", CheckpointKind::file},
                                      {"state_dict", CheckpointKind::state_dict}},
                                     [](CaseConfig& c, CheckpointKind v) { c.checkpoint = v; }),
       [](const CaseConfig& c) {
         return c.checks.names.contains("resume") || c.checkpoint == CheckpointKind::none;
       }},
  };
}

}  // namespace optbench::suite
