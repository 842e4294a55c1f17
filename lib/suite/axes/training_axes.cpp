// The axes that say what the optimizer does.
#include <fmt/format.h>

#include <algorithm>

#include "lib/subject/python/python_subject.h"
#include "lib/suite/axes/axis_sections.h"
#include "lib/suite/axes/domains.h"

namespace optbench::suite {
namespace {

constexpr uint64_t kMostScheduleSteps = 1'000'000'000'000;

bool with_cycles(const CaseConfig& c) { return c.schedule.schedule.is_cyclic(); }
bool with_wsd(const CaseConfig& c) { return c.schedule.schedule.style == LrStyle::wsd; }
bool with_decay(const CaseConfig& c) {
  return c.schedule.schedule.style != LrStyle::constant && !with_cycles(c);
}
bool with_dynamic_scale(const CaseConfig& c) { return c.loss_scaling.dynamic; }

Axis optimizer_axis() {
  std::vector<std::pair<std::string, Algorithm>> choices;
  Spellings spellings;
  std::string help = "the update rule";
  for (const Algorithm algorithm : kAlgorithms) {
    if (algorithm == Algorithm::unknown) continue;
    const RuleSpec& rule = rule_of(algorithm);
    choices.emplace_back(rule.name, algorithm);
    for (const std::string& spelling : rule.spellings) {
      spellings[spelling] = rule.name;
      help += fmt::format("; {} is accepted for {}", spelling, rule.name);
    }
  }
  return {"optimizer", "optimizer", choices.front().first, help,
          choice_domain<Algorithm>(choices, STORE_IN(hyperparameters.algorithm), spellings)};
}

Domain field_domain(const FieldSpec& field, const Setter<double>& set) {
  using Range = FieldSpec::Range;
  if (field.range == Range::flag) return boolean_domain(set);
  if (field.range == Range::fraction) return fraction_domain(set);
  if (field.range == Range::real) return real_domain(set);
  if (field.range == Range::count) return count_domain(1, FieldSpec::kMostCount, set);
  if (field.range != Range::choice) return non_negative_domain(set);
  return word_domain(field.choices, [&field, set](CaseConfig& c, const std::string& word) {
    set(c, field.position_of(word));
  });
}

Axis field_axis(Algorithm algorithm, const FieldSpec& field) {
  const auto set = [algorithm, &field](CaseConfig& c, double v) {
    field.set(
        c.hyperparameters.algorithm == algorithm ? c.hyperparameters : c.rule_fields[algorithm], v);
  };
  return {field.axis,
          field.label,
          field.text_of(field.fallback),
          field.help,
          field_domain(field, set),
          [algorithm](const CaseConfig& c) { return c.uses(algorithm); },
          field.aliases};
}

// Which tensors take which rule, and how Muon treats those that it takes.
std::vector<Axis> assignment_axes() {
  using kernels::Gemm;
  const auto splits_matrices = [](const CaseConfig& c) {
    return c.uses(Algorithm::muon) && !subject::is_python_subject(c.subject);
  };
  return {
      {"muon_scalar_optimizer", "scalar_rule", "adam",
       "the rule for tensors that Muon leaves; those are embeddings, the output layer and tensors "
       "that are not 2-D",
       choice_domain<Algorithm>({{"adam", Algorithm::adam}, {"lion", Algorithm::lion}},
                                STORE_IN(scalar_optimizer)),
       &CaseConfig::has_scalar_optimizer},
      {"muon_split_qkv", "split_qkv", "true",
       "Muon takes a fused weight's Q, K and V apart; it orthogonalises each alone",
       boolean_domain(STORE_IN(splits_qkv)), splits_matrices},
      {"muon_no_split_qkv", "whole_qkv", "false",
       "Muon takes a fused QKV weight whole; this is Megatron's spelling of --muon-split-qkv false",
       boolean_domain([](CaseConfig& c, bool v) { c.splits_qkv = c.splits_qkv && !v; }),
       splits_matrices},
      {"gemm", "gemm", "ordered",
       "how Muon multiplies matrices; ordered is in a fixed order, and native is by OpenBLAS or "
       "cuBLAS",
       choice_domain<Gemm>({{"ordered", Gemm::ordered}, {"native", Gemm::native}}, STORE_IN(gemm)),
       [](const CaseConfig& c) { return c.uses(Algorithm::muon) && c.tests_library(); }},
      {"optimizer_for", "rules", "none",
       "another rule for some tensors; the first pattern that matches a tensor's name wins",
       rule_choices_domain(STORE_IN(rule_choices))},
      {"sgd_params", "sgd", "none", "tensors that take SGD; short for --optimizer-for PATTERN=sgd",
       patterns_domain([](CaseConfig& c, const Patterns& patterns) {
         for (const NamePattern& pattern : patterns)
           c.rule_choices.push_back({pattern, Algorithm::sgd, "--sgd-params"});
       })},
  };
}

Domain loss_scale_domain() {
  const Domain constant = non_negative_domain(STORE_IN(loss_scaling.scale));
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
       non_negative_domain(STORE_IN(hyperparameters.lr)),
       nullptr,
       {"learning_rate"}},
      {"weight_decay", "decay", "0.01", "weight decay",
       non_negative_domain(STORE_IN(hyperparameters.weight_decay))},
      {"clip_grad", "clip", "1",
       "the limit on the gradient's norm; it is the norm of all tensors together, and 0 turns "
       "clipping off",
       non_negative_domain(STORE_IN(clip_grad))},
      {"maximize", "maximize", "false", "negate the gradient",
       boolean_domain(STORE_IN(hyperparameters.maximize))},
  };
  for (const Algorithm algorithm : kAlgorithmsWithKernels) {
    for (const FieldSpec& field : rule_of(algorithm).fields)
      all.push_back(field_axis(algorithm, field));
  }
  std::ranges::move(assignment_axes(), std::back_inserter(all));
  return all;
}

std::vector<Axis> subject_rule_axes() {
  std::vector<Axis> all;
  for (const Algorithm algorithm : kAlgorithms) {
    if (has_kernel(algorithm)) continue;
    for (const FieldSpec& field : rule_of(algorithm).fields)
      all.push_back(field_axis(algorithm, field));
  }
  return all;
}

std::vector<Axis> group_axes() {
  return {
      {"decay_policy", "policy", "megatron",
       "which tensors get weight decay; megatron exempts vectors and biases, matrices exempts "
       "vectors, and names exempts --no-decay-names",
       choice_domain<DecayPolicy>({{"megatron", DecayPolicy::megatron},
                                   {"all", DecayPolicy::all},
                                   {"matrices", DecayPolicy::matrices},
                                   {"names", DecayPolicy::names}},
                                  STORE_IN(rules.decay_policy)),
       [](const CaseConfig& c) { return c.no_weight_decay_cond.empty(); }},
      {"no_decay_names", "no_decay",
       "bias,layer_norm.weight,layernorm.weight,norm.weight,ln_f.weight",
       "parts of names that get no decay; it applies under --decay-policy names",
       names_domain(STORE_IN(rules.no_decay_names)),
       [](const CaseConfig& c) { return c.rules.decay_policy == DecayPolicy::names; }},
      {"no_weight_decay_cond", "exempt", "none",
       "tensors that get no weight decay; it replaces --decay-policy",
       patterns_domain(STORE_IN(no_weight_decay_cond))},
      {"scale_lr_cond", "scaled", "none",
       "tensors whose lr is multiplied; --lr-mult gives the factor",
       patterns_domain(STORE_IN(scale_lr_cond))},
      {"lr_mult", "lr_mult", "1", "a factor on some tensors' lr; --scale-lr-cond picks the tensors",
       non_negative_domain(STORE_IN(rules.lr_mult)),
       [](const CaseConfig& c) { return !c.scale_lr_cond.empty(); }},
      {"decoupled_lr", "embed_lr", "none", "lr of the embedding and output weights",
       or_word("none", non_negative_domain(STORE_IN(rules.decoupled_lr)))},
      {"decoupled_min_lr", "embed_min", "none",
       "least lr of the embedding and output weights; without it they take --min-lr",
       or_word("none", non_negative_domain(STORE_IN(rules.decoupled_min_lr))),
       [](const CaseConfig& c) { return c.rules.decoupled_lr && with_decay(c); }},
      {"lr_overrides", "overrides", "none",
       "another lr for some tensors; the first pattern that matches a tensor's name wins",
       overrides_domain(STORE_IN(rules.lr_overrides))},
      {"frozen_params", "frozen", "none", "tensors that are not trained",
       patterns_domain(STORE_IN(frozen_params))},
      {"group_by_dtype", "by_dtype", "false",
       "also split the parameter groups by dtype and device mesh",
       boolean_domain(STORE_IN(rules.split_by_dtype_and_mesh))},
  };
}

std::vector<Axis> schedule_axes() {
  return {
      {"lr_decay_style", "style", "constant", "the lr's schedule after its warm-up",
       choice_domain<LrStyle>({{"constant", LrStyle::constant},
                               {"linear", LrStyle::linear},
                               {"cosine", LrStyle::cosine},
                               {"inverse-square-root", LrStyle::inverse_square_root},
                               {"wsd", LrStyle::wsd},
                               {"lambda-linear", LrStyle::lambda_linear},
                               {"lambda-cosine", LrStyle::lambda_cosine}},
                              STORE_IN(schedule.schedule.style),
                              {{"inverse_square_root", "inverse-square-root"},
                               {"lambdalinear", "lambda-linear"},
                               {"lambdawarmupcosine", "lambda-cosine"}})},
      {"min_lr", "min_lr", "0", "the lr at the end of its decay",
       non_negative_domain(STORE_IN(min_lr)), &with_decay},
      {"lr_warmup_iters", "warmup", "0", "steps of the lr's linear warm-up",
       count_domain(0, kMostScheduleSteps, STORE_IN(schedule.schedule.warmup_steps))},
      {"lr_warmup_fraction", "warm_share", "none",
       "length of the warm-up, as a share of --lr-decay-iters",
       or_word("none", fraction_domain(STORE_IN(schedule.warmup_fraction)))},
      {"lr_warmup_init", "init", "0", "lr at the start of the warm-up",
       non_negative_domain(STORE_IN(schedule.schedule.warmup_init)),
       [](const CaseConfig& c) {
         return c.schedule.schedule.warmup_steps > 0 || c.schedule.warmup_fraction;
       }},
      {"lr_decay_iters", "decay_end", "auto",
       "the step at which the lr's decay ends; auto is the run's last",
       count_domain(1, kMostScheduleSteps, STORE_IN(schedule.schedule.decay_steps), "auto"),
       [](const CaseConfig& c) { return with_decay(c) || c.schedule.warmup_fraction; }},
      {"lr_wsd_decay_iters", "wsd_steps", "auto",
       "steps of the wsd schedule's final decay; auto is a fifth of the schedule",
       count_domain(1, kMostScheduleSteps, STORE_IN(schedule.schedule.wsd_steps), "auto"),
       &with_wsd},
      {"lr_wsd_decay_style", "wsd", "exponential", "shape of the wsd schedule's final decay",
       choice_domain<WsdStyle>({{"exponential", WsdStyle::exponential},
                                {"linear", WsdStyle::linear},
                                {"cosine", WsdStyle::cosine},
                                {"minus_sqrt", WsdStyle::minus_sqrt}},
                               STORE_IN(schedule.schedule.wsd_style)),
       &with_wsd},
      {"cycle_lengths", "cycles", "10000000000000", "steps in each cycle of a lambda schedule",
       numbers_domain(true, STORE_IN(schedule.cycle_lengths)), &with_cycles},
      {"warm_up_steps", "warm_up", "1000", "steps of warm-up in each cycle of a lambda schedule",
       numbers_domain(true, STORE_IN(schedule.cycle_warm_ups)), &with_cycles},
      {"f_start", "f_start", "1e-06", "a lambda schedule's factor on the lr at a cycle's start",
       numbers_domain(false, STORE_IN(schedule.cycle_starts)), &with_cycles},
      {"f_max", "f_max", "1", "a lambda schedule's factor on the lr after a cycle's warm-up",
       numbers_domain(false, STORE_IN(schedule.cycle_maxima)), &with_cycles},
      {"f_min", "f_min", "1", "a lambda schedule's factor on the lr at a cycle's end",
       numbers_domain(false, STORE_IN(schedule.cycle_minima)), &with_cycles},
      {"start_weight_decay", "wd_start", "none",
       "weight decay at the first step; without it, --weight-decay",
       or_word("none", non_negative_domain(STORE_IN(schedule.start_weight_decay)))},
      {"end_weight_decay", "wd_end", "none",
       "weight decay at the end of its rise; without it, --weight-decay",
       or_word("none", non_negative_domain(STORE_IN(schedule.end_weight_decay)))},
      {"weight_decay_incr_style", "wd_style", "constant", "shape of the weight decay's rise",
       choice_domain<WeightDecayStyle>({{"constant", WeightDecayStyle::constant},
                                        {"linear", WeightDecayStyle::linear},
                                        {"cosine", WeightDecayStyle::cosine}},
                                       STORE_IN(schedule.weight_decay_style)),
       [](const CaseConfig& c) {
         return c.schedule.start_weight_decay || c.schedule.end_weight_decay;
       }},
      {"weight_decay_incr_iters", "wd_steps", "auto",
       "steps of the weight decay's rise; auto is the whole run",
       count_domain(1, kMostScheduleSteps, STORE_IN(schedule.weight_decay_steps), "auto"),
       [](const CaseConfig& c) {
         return c.schedule.weight_decay_style != WeightDecayStyle::constant;
       }},
  };
}

std::vector<Axis> step_axes() {
  using subject::Reload;
  return {
      // Megatron takes a loss scale of 0 and a negative clipping norm for "off". Here they are
      // errors, so that a typing slip is not taken for a choice.
      {"loss_scale", "scale", "none",
       "the loss scale; gradients are multiplied by it before they are narrowed to their dtype",
       loss_scale_domain()},
      {"initial_loss_scale", "first_scale", "4294967296", "where a dynamic loss scale starts",
       non_negative_domain(STORE_IN(initial_loss_scale)), &with_dynamic_scale},
      {"min_loss_scale", "min_scale", "1", "the least dynamic loss scale",
       non_negative_domain(STORE_IN(loss_scaling.min_scale)), &with_dynamic_scale},
      {"loss_scale_window", "window", "1000",
       "steps with no overflow after which a dynamic loss scale doubles",
       count_domain(1, 1'000'000'000, STORE_IN(loss_scaling.window)), &with_dynamic_scale},
      {"hysteresis", "hysteresis", "2",
       "overflows after which a dynamic loss scale starts to halve",
       count_domain(1, 1'000'000'000, STORE_IN(loss_scaling.hysteresis)), &with_dynamic_scale},
      {"missing_grads", "missing", "none", "tensors that get no gradient on one step in three",
       patterns_domain(STORE_IN(missing_grads))},
      {"zero_grad", "zero_grad", "set_to_none",
       "how gradients are cleared; with zeros, a tensor that gets no gradient is still updated",
       choice_domain<bool>({{"set_to_none", true}, {"zeros", false}}, STORE_IN(set_to_none))},
      {"reload_model_params", "reload", "none",
       "test a reload of the weights; the optimizer starts from other weights, and reloads the "
       "right ones from this source",
       choice_domain<Reload>(
           {{"none", Reload::none}, {"model", Reload::model}, {"state_dict", Reload::state_dict}},
           STORE_IN(reload))},
      {"checkpoint", "via", "auto",
       "what the resume check saves to; auto is a file, and nothing past 2^24 elements",
       choice_domain<CheckpointKind>({{"auto", CheckpointKind::automatic},
                                      {"none", CheckpointKind::none},
                                      {"file", CheckpointKind::file},
                                      {"state_dict", CheckpointKind::state_dict}},
                                     STORE_IN(checkpoint)),
       [](const CaseConfig& c) {
         return c.checks.names.contains("resume") || c.checkpoint == CheckpointKind::none;
       }},
  };
}

}  // namespace optbench::suite
