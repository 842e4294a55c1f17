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
  draft.leave_unless("muon_fp32_matmul_prec", "medium", Effect::update);
  for (const char* field :
       {"muon_split_qkv_per_head", "muon_split_mla_qkv", "moe_router_skip_muon"})
    draft.leave_if_on(field, Effect::update);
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

// The samples in one of the first steps. A schedule of batch sizes starts as "0:384 200B:768".
int64_t first_batch_size(Settings& settings, const std::string& needed_by) {
  const std::string first = split(settings.word("step_batch_size_schedule", ""), ' ').at(0);
  const int64_t batch = first.starts_with("0:")
                            ? static_cast<int64_t>(parse_count(first.substr(2)).value_or(0))
                            : settings.count("global_batch_size").value_or(0);
  if (batch > 0) return batch;
  throw Unresolved(fmt::format("{} needs a global batch size", needed_by), "global_batch_size");
}

// From PREFIX_iters, or PREFIX_samples over the batch. Megatron-DeepSpeed's PREFIX_tokens wins over
// both.
std::optional<int64_t> iterations_of(Settings& settings, const std::string& prefix) {
  const std::optional<int64_t> iterations = settings.count(prefix + "_iters");
  const int64_t samples = settings.count(prefix + "_samples").value_or(0);
  if (const int64_t tokens = prefix == "train" ? 0 : settings.count(prefix + "_tokens").value_or(0);
      tokens > 0) {
    const int64_t length = settings.count("seq_length").value_or(0);
    if (length == 0)
      throw Unresolved(fmt::format("{}_tokens needs a sequence length", prefix), "seq_length");
    return ceil_div(ceil_div(tokens, length), first_batch_size(settings, prefix + "_tokens"));
  }
  if (iterations.value_or(0) > 0 || samples == 0) return iterations;
  return ceil_div(samples, first_batch_size(settings, prefix + "_samples"));
}

std::optional<int64_t> length_of_run(Settings& settings) {
  // Lightning and verl write -1 for no limit.
  if (settings.word("train_iters", "") == "-1") return std::nullopt;
  return iterations_of(settings, "train");
}

void take_megatron_schedule(Draft& draft) {
  Settings& settings = draft.settings;
  draft.take_field("lr_decay_style", "linear");
  const auto is_constant = has_value(draft, "lr_decay_style", "constant");
  draft.take_field("min_lr", "0", std::not_fn(is_constant));
  draft.take("lr_warmup_iters", [&] { return text_of(iterations_of(settings, "lr_warmup")); });
  draft.take_field("lr_warmup_fraction", {}, [&] { return !draft.is_flagged("lr_warmup_iters"); });
  draft.take_field("lr_warmup_init");
  draft.take("lr_decay_iters", [&]() -> MaybeText {
    if (const auto own = iterations_of(settings, "lr_decay")) return text_of(own);
    if (const std::optional<int64_t> all = length_of_run(settings)) {
      const std::optional<int64_t> held = settings.count("constant_steps");
      if (!held) return text_of(all);
      // NeMo drops to the least lr straight after the warm-up, if no steps are left for a decay.
      return std::to_string(std::max(*all - *held, draft.count_of("lr_warmup_iters") + 1));
    }
    if (is_constant() || draft.value_of("lr_warmup_iters") == "0") return std::nullopt;
    throw Unresolved("it has a warm-up, and does not say how long the run is", "train_iters");
  });
  draft.take("lr_wsd_decay_iters",
             [&] { return text_of(iterations_of(settings, "lr_wsd_decay")); });
  draft.take_field("lr_wsd_decay_style", "exponential", has_value(draft, "lr_decay_style", "wsd"));
  draft.take("weight_decay_incr_iters", [&]() -> MaybeText {
    if (settings.word("weight_decay_incr_style", "constant") == "constant" ||
        settings.text("start_weight_decay") == settings.text("end_weight_decay"))
      return std::nullopt;
    settings.used_keys();
    if (const auto all = length_of_run(settings)) return text_of(all);
    throw Unresolved("its weight decay rises, and it does not say how long the run is",
                     "train_iters");
  });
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
  if (settings.flag("use_megatron_fsdp")) {
    const std::string own = settings.word("megatron_fsdp_main_params_dtype", "fp32");
    return own == "auto" || dtype_spelt(own) == dtype_spelt(draft.value_of("params_dtype")) ? "none"
                                                                                            : own;
  }
  std::string dtype = settings.word("main_params_dtype", "fp32");
  const bool is_split =
      settings.flag("use_precision_aware_optimizer") && dtype_spelt(dtype) == DType::fp32 &&
      draft.value_of("params_dtype") == "bf16" && settings.flag("store_param_remainders", true) &&
      draft.value_of("fp8_param_gather") == "false" &&
      settings.word("fp8_recipe", "delayed") == "delayed";
  return is_split ? "remainder" : dtype;
}

void take_megatron_fp8(Draft& draft) {
  Settings& settings = draft.settings;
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
  draft.take_field("fp8_param_gather", {}, [&] {
    if (!has_fp8()) return false;
    if (draft.value_of("params_dtype") == "bf16") return true;
    // Here FP8 weights are cast from bf16 ones.
    draft.leave_if_on("fp8_param_gather", Effect::state, "params_dtype");
    return false;
  });
  const auto is_delayed = has_value(draft, "fp8_recipe", "delayed");
  draft.take_field("fp8_margin", "0", is_delayed);
  draft.take_field("fp8_amax_history_len", "1", is_delayed);
  draft.take_field("fp8_amax_compute_algo", "most_recent", is_delayed);
}

void take_megatron_formats(Draft& draft, const std::function<bool()>& sums_in_fp32) {
  Settings& settings = draft.settings;
  draft.take("params_dtype", [&] { return megatron_params_dtype(settings); });
  if (const DraftValue* dtype = draft.find("params_dtype");
      dtype->value == "fp32" && dtype->keys.empty() && !draft.is_flagged("params_dtype"))
    draft.warnings.emplace_back(
        "the recipe asks for no 16-bit weights, so they are fp32; if the program does, give "
        "--params-dtype");
  take_megatron_fp8(draft);
  draft.take("main_params_dtype", [&] { return megatron_master(draft); });
  draft.take("main_grads_dtype", [&]() -> std::string {
    if (settings.flag("use_megatron_fsdp")) {
      std::string buffer = settings.word("megatron_fsdp_main_grads_dtype", "auto");
      if (buffer != "auto") return buffer;
    }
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
  draft.take("use_distributed_optimizer", [&]() -> std::string {
    std::string asked = settings.word("use_distributed_optimizer", "false");
    if (settings.flag("use_megatron_fsdp")) {
      draft.note_only_state_is_sharded("Megatron-FSDP");
      asked = "true";
    }
    if (!draft.uses("muon")) return asked;
    const bool is_layer_wise = settings.flag("use_layer_wise_distributed_optimizer") ||
                               settings.word("optimizer", "") == "dist_muon";
    return is_layer_wise ? "true" : asked;
  });
  if (!draft.uses("muon"))
    draft.leave_if_on("use_layer_wise_distributed_optimizer", Effect::layout);
  if (settings.is_on("num_experts") || draft.size_of("ep") != 1)
    draft.leave_unless("expert_tensor_parallel_size", std::to_string(draft.size_of("tp")),
                       Effect::layout);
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
  const DraftValue* model = draft.find("model");
  if (model == nullptr || model->problem) return;
  // GPT-2's shapes have biases in every layer and norm, and Llama's and Mixtral's have none.
  const bool has_biases = model->value.starts_with("gpt2");
  if (has_biases) draft.leave_if_on("disable_bias_linear", Effect::tensors, "model");
  draft.leave_unless("add_bias_linear", has_biases ? "true" : "false", Effect::tensors, "model");
  draft.leave_unless("normalization", has_biases ? "layernorm" : "rmsnorm", Effect::tensors,
                     "model");
}

// From OptimizerConfig, DistributedDataParallelConfig, TransformerConfig and the arguments of
// Megatron Core 0.21, and from what its forks add.
const KeyRules& megatron_key_rules() {
  static const KeyRules rules{
      {"rmsnorm_weight_decay_mult|apply_wd_to_qk_layernorm|no_weight_decay_cond_type|"
       "no_weight_decay_cond",
       Effect::update, "no_weight_decay_cond"},
      {"head_lr_mult|lr_mult", Effect::update, "lr_mult", R"(1(\.0*)?)"},
      {"embedding_min_norm|grad_norm_skip_threshold|dsa_indexer_clip_grad|use_mup|qk_clip|"
       "deepspeed|deepspeed_config|yaml_cfg|skip_sync_grad_norm_across_mp",
       Effect::update},
      {"rampup_batch_size|step_lr_rescale_schedule|iterations_to_skip", Effect::schedule,
       "lr_decay_iters"},
      {"^peft|flextron", Effect::tensors, "frozen_params"},
      {"qk_layernorm|add_qkv_bias|attention_output_gate|experimental_attention_variant|"
       "(?:q|kv|output_projection)_lora_rank|moe_latent_size|is_hybrid_model|enable_mhc_"
       "connections|wide_residual|"
       "heterogeneous_layers_config_[^.]*|use_checkpoint_args",
       Effect::tensors, "model"},
      {"softmax_type", Effect::tensors, "model", "vanilla|off-by-one"},
      {"optimizer_cpu_offload|offload_optimizer_states|cpu_optimizer|use_torch_fsdp2|"
       "use_custom_fsdp|fsdp|fp4|fp4_format|fp4_param|fp4_param_gather|first_last_layers_bf16|"
       "keep_mtp_in_bf16|te_precision_config_file|quant_recipe|kitchen_(?:config_file|recipe_"
       "number)",
       Effect::state},
      {"megatron_fsdp_main_params_dtype", Effect::state, "main_params_dtype", ".*(fp|float)32"},
      {"megatron_fsdp_main_grads_dtype", Effect::state, "main_grads_dtype", "auto|.*(fp|float)32"},
      {"megatron_fsdp_grad_comm_dtype", Effect::layout, "", "auto|.*(fp|float)32"},
      {"(?:ddp_)?num_buckets", Effect::layout, "ddp_bucket_size"},
      {"(?:ddp_|gtp_remat_)?(?:average_in_collective|reduce_scatter_with_fp32_accumulation|"
       "param_name_patterns_for_fp32_local_accumulation)",
       Effect::layout},
      {"(?:expert_)?num_distributed_optimizer_instances|(?:expert_)?gtp_weight_remat_size|"
       "(?:expert_)?tensor_parallel_num_weight_shards",
       Effect::layout, "", "1"},
      {"outer_dp_sharding_strategy", Effect::layout, "", "no_shard"},
      // The settings of rules that are not in use, and those that depend on a key above.
      {"(?:muon|soap|adaptive_muon|mup|dino)_[^.]*|optimizer_offload_fraction|"
       "use_torch_optimizer_for_cpu_offload|overlap_cpu_optimizer_d2h_h2d|pin_cpu_(?:grads|params)|"
       "(?:no_use_)?layer_wise_param_layout|step_lr_rescale_warmup_samples",
       kHarmless},
      // These change when or where something is done, and not its result.
      {"_target_|_call_|timers|config_logger_dir|barrier_with_l1_time|optimizer_cuda_graph|"
       "reuse_grad_buf_for_mxfp8_param_ag|overlap_[^.]*|cuda_graph_[^.]*|check_optimizer_step_"
       "success|"
       "rl_offload_optimizer_during_inference|contiguous_(?:grad|param)_buffer|bucket_cap_mb|"
       "skip_warmup|ft_num_warmup_iters|^(?:checkpoint|logger|dataset|exp_manager|profiling|log)",
       kHarmless},
      // These concern a checkpoint.
      {"[^.]*(?:ckpt|distrib_optim)_[^.]*|(?:override|use_checkpoint)_(?:opt_param|lr)_scheduler",
       kHarmless},
      // Megatron-Bridge works these out from the others.
      {R"(scheduler\.(?:lr_warmup_steps|lr_decay_steps|wd_incr_steps|wsd_decay_steps))",
       kHarmless}};
  return rules;
}

}  // namespace

void take_megatron_formats_and_layout(Draft& draft, const std::function<bool()>& sums_in_fp32) {
  // A field that does not apply to this job is still one that is understood.
  for (const char* field : {"use_precision_aware_optimizer", "store_param_remainders",
                            "params_dtype", "main_params_dtype", "main_grads_dtype", "loss_scale",
                            "use_layer_wise_distributed_optimizer"})
    draft.settings.is_on(field);
  take_megatron_formats(draft, sums_in_fp32);
  take_megatron_layout(draft);
  draft.key_rules.push_back(&megatron_key_rules());
}

void draft_from_megatron_core(Draft& draft, const std::function<bool()>& sums_in_fp32,
                              const std::string& further_rule) {
  take_megatron_optimizer(draft, further_rule);
  for (const char* field : {"train_iters", "constant_steps"}) draft.settings.is_on(field);
  take_megatron_schedule(draft);
  // The schedule counts samples, so it runs faster once the batches grow.
  draft.leave_if_on("step_batch_size_schedule", Effect::schedule, "lr_decay_iters");
  take_megatron_formats_and_layout(draft, sums_in_fp32);
}

}  // namespace optbench::importer
