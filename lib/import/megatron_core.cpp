// Megatron Core's settings, under its own field names.
#include <fmt/format.h>

#include <algorithm>

#include "lib/core/dtype.h"
#include "lib/core/text.h"
#include "lib/import/frameworks.h"

namespace optbench::importer {
namespace {

// The condition, for take_field, that another axis has this value.
std::function<bool()> has_value(const Draft& draft, const char* axis, std::string_view value) {
  return [&draft, axis, value = std::string(value)] { return draft.value_of(axis) == value; };
}

// The defaults are OptimizerConfig's.
void take_megatron_muon(Draft& draft) {
  Settings& settings = draft.settings;
  const auto is_muon = [&] { return draft.uses("muon"); };
  for (const auto& [axis, usual] : {std::pair{"muon_scalar_optimizer", "adam"},
                                    {"muon_momentum", "0.95"},
                                    {"muon_num_ns_steps", "5"},
                                    {"muon_coefficient_type", "quintic"},
                                    {"muon_scale_mode", "spectral"},
                                    {"muon_extra_scale_factor", "1"}})
    draft.take_field(axis, usual, is_muon);
  if (!is_muon()) return;
  // The second key is that of older releases.
  draft.take("muon_nesterov", [&] {
    return settings.word("muon_nesterov", settings.word("muon_use_nesterov", "false"));
  });
  draft.take("muon_split_qkv", [&] {
    const bool splits = settings.flag("muon_split_qkv", true);
    return !settings.flag("muon_no_split_qkv") && splits ? "true" : "false";
  });
  draft.warn_unless("muon_fp32_matmul_prec", "medium");
  for (const char* field : {"muon_split_qkv_per_head", "muon_split_mla_qkv"})
    draft.warn_if_on(field);
  // These change only how the same products are computed. Any other may change the rule.
  for (const char* field : {"muon_use_syrk", "muon_ns_batch_size", "muon_concurrent_groups",
                            "muon_no_concurrent_groups"})
    settings.is_on(field);
  draft.closed_sections = {"muon_", "optimizer.muon_", "optim.config.muon_"};
}

void take_megatron_optimizer(Draft& draft, const std::string& further_rule) {
  Settings& settings = draft.settings;
  draft.take_rule({"adam", "sgd", "lion", further_rule}, [&]() -> std::string {
    const std::string name = settings.word("optimizer", "adam");
    if (name == "dist_muon") return "muon";
    const bool is_adam = name.ends_with("fused_adam") || name == "mcore_distributed_optim";
    return is_adam ? "adam" : name;
  });
  draft.take("lr", [&] {
    if (MaybeText lr = settings.text("lr")) return lr;
    throw Unresolved("it has no lr, and Megatron has no default");
  });
  draft.take_field("weight_decay", "0.01");
  draft.take("clip_grad",
             [&] { return number_text(std::max(0.0, settings.real("clip_grad").value_or(1))); });
  take_megatron_muon(draft);
  for (const Algorithm algorithm : kPlainRules) {
    const RuleSpec& rule = rule_of(algorithm);
    for (const FieldSpec& field : rule.fields)
      draft.take_field(field.axis, default_in("megatron", field),
                       [&] { return draft.uses(rule.name); });
  }
  draft.take_field("decay_policy");
  draft.take_field("decoupled_lr");
  draft.take_field("decoupled_min_lr");
}

// From PREFIX_iters, or PREFIX_samples over the batch.
std::optional<int64_t> iterations_of(Settings& settings, const std::string& prefix) {
  const std::optional<int64_t> iterations = settings.count(prefix + "_iters");
  const std::optional<int64_t> samples = settings.count(prefix + "_samples");
  if (iterations.value_or(0) > 0 || samples.value_or(0) == 0) return iterations;
  const int64_t batch = settings.count("global_batch_size").value_or(0);
  if (batch == 0)
    throw Unresolved(fmt::format("{}_samples needs a global batch size", prefix),
                     "global_batch_size");
  return ceil_div(*samples, batch);
}

void take_megatron_schedule(Draft& draft) {
  Settings& settings = draft.settings;
  draft.take_field("lr_decay_style", "linear");
  const auto is_constant = has_value(draft, "lr_decay_style", "constant");
  draft.take_field("min_lr", "0", std::not_fn(is_constant));
  draft.take("lr_warmup_iters", [&] { return text_of(iterations_of(settings, "lr_warmup")); });
  draft.take_field("lr_warmup_fraction");
  draft.take_field("lr_warmup_init");
  draft.take("lr_decay_iters", [&]() -> MaybeText {
    if (const auto own = iterations_of(settings, "lr_decay")) return text_of(own);
    // Lightning writes -1 for no limit.
    const bool is_open = settings.word("train_iters", "") == "-1";
    const std::optional<int64_t> all = is_open ? std::nullopt : iterations_of(settings, "train");
    if (all) return text_of(std::optional(*all - settings.count("constant_steps").value_or(0)));
    if (is_constant() || draft.value_of("lr_warmup_iters") == "0") return std::nullopt;
    throw Unresolved("it has a warm-up, and does not say how long the run is", "train_iters");
  });
  draft.take("lr_wsd_decay_iters",
             [&] { return text_of(iterations_of(settings, "lr_wsd_decay")); });
  draft.take_field("lr_wsd_decay_style", "exponential", has_value(draft, "lr_decay_style", "wsd"));
  // At a constant decay, they stand in for weight_decay.
  for (const char* axis : {"weight_decay_incr_style", "start_weight_decay", "end_weight_decay"})
    draft.take_field(axis);
}

std::string megatron_params_dtype(Settings& settings) {
  const bool is_bf16 = settings.flag("bf16");
  const bool is_fp16 = settings.flag("fp16");
  if (is_bf16 && is_fp16) throw Unresolved("it asks for both bf16 and fp16");
  if (is_bf16 || is_fp16) return is_bf16 ? "bf16" : "fp16";
  return settings.word("params_dtype", "fp32");
}

// Only the fused path splits a master into the bf16 weight and a remainder.
std::string megatron_master(Draft& draft) {
  Settings& settings = draft.settings;
  std::string dtype = settings.word("main_params_dtype", "fp32");
  const bool is_split =
      settings.flag("use_precision_aware_optimizer") && dtype_spelt(dtype) == DType::fp32 &&
      draft.value_of("params_dtype") == "bf16" && settings.flag("store_param_remainders", true) &&
      draft.value_of("fp8_param_gather") == "false" &&
      settings.word("fp8_recipe", "delayed") == "delayed";
  return is_split ? "remainder" : dtype;
}

void take_megatron_formats(Draft& draft, const std::function<bool()>& sums_in_fp32) {
  Settings& settings = draft.settings;
  draft.take("params_dtype", [&] { return megatron_params_dtype(settings); });
  if (const DraftValue* dtype = draft.find("params_dtype");
      dtype->value == "fp32" && dtype->keys.empty() && !draft.is_flagged("params_dtype"))
    draft.warnings.emplace_back(
        "the recipe asks for no 16-bit weights, so they are fp32; if the program does, give "
        "--params-dtype");
  const auto has_fp8 = [&] {
    const std::string format = settings.word("fp8_format", "false");
    return format != "false" && format != "none";
  };
  draft.take("fp8_format", [&]() -> MaybeText {
    if (!has_fp8()) return std::nullopt;
    if (settings.word("fp8_format", "") != "true") return settings.text("fp8_format");
    return settings.flag("fp8_hybrid") ? "hybrid" : "e4m3";
  });
  draft.take_field("fp8_recipe", "delayed", has_fp8);
  draft.take_field("fp8_param_gather", {}, has_fp8);
  const auto is_delayed = has_value(draft, "fp8_recipe", "delayed");
  draft.take_field("fp8_margin", "0", is_delayed);
  draft.take_field("fp8_amax_history_len", "1", is_delayed);
  draft.take_field("fp8_amax_compute_algo", "most_recent", is_delayed);
  draft.take("main_params_dtype", [&] { return megatron_master(draft); });
  draft.take("main_grads_dtype", [&]() -> std::string {
    std::string own = settings.word("main_grads_dtype", "fp32");
    if (dtype_spelt(own) != DType::fp32) return own;
    return sums_in_fp32() ? "fp32" : draft.value_of("params_dtype");
  });
  draft.take_field("exp_avg_dtype", "fp32");
  draft.take_field("exp_avg_sq_dtype", "fp32");
  const auto is_narrow = [&](const DraftValue& taken) {
    return taken.axis.starts_with("exp_avg") && !taken.problem && taken.value != "fp32";
  };
  if (std::ranges::any_of(draft.values, is_narrow) &&
      !settings.is_on("use_precision_aware_optimizer"))
    draft.notes.emplace_back(
        "Megatron refuses narrow moments without use_precision_aware_optimizer");

  draft.take("loss_scale", [&]() -> MaybeText {
    if (settings.word("loss_scale", "") == "dynamic") return "dynamic";
    const double constant = settings.real("loss_scale").value_or(0);
    if (constant != 0) return number_text(constant);
    return draft.value_of("params_dtype") == "fp16" ? MaybeText("dynamic") : std::nullopt;
  });
  const auto is_dynamic = has_value(draft, "loss_scale", "dynamic");
  draft.take_field("initial_loss_scale", "4294967296", is_dynamic);
  draft.take_field("min_loss_scale", "1", is_dynamic);
  draft.take_field("loss_scale_window", "1000", is_dynamic);
  draft.take_field("hysteresis", "2", is_dynamic);
}

void take_megatron_layout(Draft& draft) {
  Settings& settings = draft.settings;
  for (const char* axis : {"tp", "cp", "pp", "ep"})
    draft.take(axis, [&] { return settings.word(suite::find_axis(axis)->aliases.front(), "1"); });
  draft.take("use_distributed_optimizer", [&] {
    const std::string asked = settings.word("use_distributed_optimizer", "false");
    if (!draft.uses("muon")) return asked;
    const bool is_layer_wise = settings.flag("use_layer_wise_distributed_optimizer") ||
                               settings.word("optimizer", "") == "dist_muon";
    return is_layer_wise ? "true" : asked;
  });
  if (!draft.uses("muon")) draft.warn_if_on("use_layer_wise_distributed_optimizer");
  draft.take_field("muon_tp_mode", "duplicated",
                   [&] { return draft.uses("muon") && draft.size_of("tp") != 1; });
  if (const DraftValue* mode = draft.find("muon_tp_mode");
      mode != nullptr && mode->keys.empty() && !draft.is_flagged("muon_tp_mode"))
    draft.notes.emplace_back(
        "until August 2026, Megatron's default tp mode was another; for that, add --muon-tp-mode "
        "blockwise");
  draft.take_field("sequence_parallel", {}, [&] { return draft.size_of("tp") != 1; });
  draft.take_field("overlap_param_gather", {},
                   has_value(draft, "use_distributed_optimizer", "true"));
  draft.take_field("ddp_bucket_size", {}, [&] { return settings.flag("overlap_grad_reduce"); });
  draft.take_field("calculate_per_token_loss");
  draft.take("model", [&] { return megatron_model(settings); });
}

}  // namespace

void draft_from_megatron_core(Draft& draft, const std::function<bool()>& sums_in_fp32,
                              const std::string& further_rule) {
  take_megatron_optimizer(draft, further_rule);
  take_megatron_schedule(draft);
  take_megatron_formats(draft, sums_in_fp32);
  take_megatron_layout(draft);
  for (const char* field : {"optimizer_cpu_offload",
                            "use_torch_fsdp2",
                            "use_megatron_fsdp",
                            "use_custom_fsdp",
                            "fp4",
                            "fp4_format",
                            "fp4_param_gather",
                            "first_last_layers_bf16",
                            "deepspeed",
                            "yaml_cfg",
                            "rampup_batch_size",
                            "fsdp",
                            "peft._target_",
                            "offload_optimizer_states",
                            "grad_norm_skip_threshold",
                            "apply_wd_to_qk_layernorm",
                            "no_weight_decay_cond_type",
                            "use_mup",
                            "qk_clip",
                            "head_lr_mult",
                            "average_in_collective",
                            "ddp_average_in_collective",
                            "reduce_scatter_with_fp32_accumulation",
                            "ddp_reduce_scatter_with_fp32_accumulation"})
    draft.warn_if_on(field);
  for (const auto& [field, usual] : {std::pair{"num_distributed_optimizer_instances", int64_t{1}},
                                     {"expert_tensor_parallel_size", draft.size_of("tp")}}) {
    if (!draft.settings.is_on(field)) continue;
    try {
      if (draft.settings.count(field) == usual) continue;
    } catch (const Unresolved&) {
      // It may then be another.
    }
    draft.warn_if_on(field);
  }
}

}  // namespace optbench::importer
