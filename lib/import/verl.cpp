// verl's YAML: the actor of a PPO trainer, an SFT trainer, or an `optim` section by itself.
#include <fmt/format.h>

#include <cmath>

#include "lib/import/frameworks.h"

namespace optbench::importer {
namespace {

constexpr const char* kActor = "actor_rollout_ref.actor.";

// The words that name the engine: the optimizer's class, the strategy and Hydra's choices.
std::string verl_engine_words(const Settings& settings, const std::string& optim) {
  std::string words;
  for (const Setting& setting : settings.unread()) {
    const std::string key = plain_key(setting.key);
    const bool is_choice =
        key.starts_with("defaults.") && (key.ends_with("optim") || key.ends_with("engine"));
    if (is_choice || key == optim + "_target_" || key == std::string(kActor) + "strategy" ||
        key == "engine.strategy")
      words += lowercase(setting.value.value_or("")) + " ";
  }
  return words;
}

// `optim` and `engine` are the sections of each.
void draft_from_verl_on_megatron(Draft& draft, const std::string& optim,
                                 const std::string& engine) {
  Settings& settings = draft.settings;
  const std::string over = optim + "override_optimizer_config.";
  look_in_configs(settings, {over, engine + "override_ddp_config.",
                             engine + "override_transformer_config.", optim, engine});
  const auto only_override = [&](const std::string& field) {
    settings.is_on(field);
    const Setting* own = settings.at(over + field);
    settings.imply(field, own == nullptr ? "null" : own->value.value_or("null"),
                   own == nullptr ? "" : own->key);
  };
  // verl does not pass `betas` on to Megatron.
  const double beta1 = settings.real("adam_beta1").value_or(0.9);
  if (settings.at(over + "adam_beta2") == nullptr &&
      (beta1 != 0.9 || settings.real("adam_beta2").value_or(0.999) != 0.999))
    draft.notes.emplace_back(
        "verl does not give its betas to Megatron; override_optimizer_config.adam_beta1 and "
        "adam_beta2 do");
  for (const char* field : {"adam_beta1", "adam_beta2", "lion_beta1", "lion_beta2"})
    only_override(field);
  settings.define({{"params_dtype", engine + "dtype", "bf16"},
                   {"lr_decay_iters", optim + "lr_decay_steps"},
                   {"lr_wsd_decay_iters", optim + "lr_wsd_decay_steps"},
                   {"lr_decay_style", "", "constant"},
                   {"use_distributed_optimizer", "", "true"},
                   {"sequence_parallel", "", "true"},
                   {"muon_tp_mode", "", "blockwise"}});
  if (dtype_spelt(settings.word("params_dtype", "")) == DType::fp16)
    settings.assume("initial_loss_scale", "32768");
  if (!settings.flag("use_precision_aware_optimizer")) {
    for (const char* field : {"main_grads_dtype", "exp_avg_dtype", "exp_avg_sq_dtype"})
      only_override(field);
  }
  if (settings.flag("muon_match_adamw_update_rms"))
    settings.imply_from("muon_extra_scale_factor",
                        number_text(std::sqrt((1 - beta1) / (1 + beta1))),
                        "muon_match_adamw_update_rms");
  // Steps win over the ratio, and -1 stands for none.
  const bool has_steps = settings.real("lr_warmup_iters").value_or(0) > 0;
  if (!settings.is_on("lr_warmup_fraction") || has_steps)
    settings.imply("lr_warmup_fraction", "null", "");
  if (!has_steps) settings.imply("lr_warmup_iters", "null", "");
  draft_from_megatron_core(draft, [&] { return settings.flag("grad_reduce_in_fp32", true); });
}

void draft_from_verl_on_fsdp(Draft& draft, const std::string& optim, const std::string& engine) {
  Settings& settings = draft.settings;
  const std::string over = optim + "override_optimizer_config.";
  settings.look_in({});
  settings.define(
      {{"optimizer", optim + "optimizer", "AdamW"},
       {"weight_decay", fmt::format("{}weight_decay {}weight_decay", over, optim), "0.01"},
       {"adam_beta1", optim + "betas.0"},
       {"adam_beta2", optim + "betas.1"},
       {"adam_eps", over + "eps"},
       {"clip_grad", fmt::format("{0}grad_clip {0}clip_grad {1}grad_clip", optim, kActor), "1"},
       {"actor_clip", std::string(kActor) + "grad_clip"},
       {"lr_decay_style", fmt::format("{0}warmup_style {0}lr_scheduler_type", optim)},
       {"min_lr_ratio", optim + "min_lr_ratio"},
       {"params_dtype", engine + "model_dtype", "fp32"},
       {"compute_dtype", engine + "mixed_precision.param_dtype " + engine + "dtype"},
       {"loss_scale_window", "", "400"}});
  if (dtype_spelt(settings.word("compute_dtype", "bf16")) == DType::fp16)
    settings.imply_from("scales_loss", "true", "compute_dtype");
  take_pytorch_optimizer(draft);
  take_pytorch_clipping(draft);
  // Older releases clip by the actor's own key.
  draft.leave_unless("actor_clip", settings.word("clip_grad", ""), Effect::update, "clip_grad");
  take_pytorch_schedule(draft);
  take_pytorch_formats(draft);
  draft.take("use_distributed_optimizer", [] { return "true"; });
  draft.note_only_state_is_sharded("FSDP");
}

}  // namespace

void draft_from_verl(Draft& draft) {
  Settings& settings = draft.settings;
  const bool is_ppo = settings.has_section("actor_rollout_ref.");
  const std::string owner = is_ppo ? kActor : "";
  const Setting* target = settings.at("_target_");
  const bool is_bare = target != nullptr && target->value.value_or("").ends_with("OptimizerConfig");
  const std::string optim = is_bare ? "" : owner + "optim.";
  if (!is_bare && !settings.has_section(optim) && !settings.has_section("trainer."))
    throw InputError("it is verl's, and is neither a trainer's file nor an optimizer's");
  const std::string words = verl_engine_words(settings, optim);
  const auto names = [&](const char* engine) { return words.find(engine) != std::string::npos; };
  for (const char* other : {"veomni", "torchtitan", "automodel"}) {
    if (names(other))
      throw InputError(fmt::format("it is verl's, whose {} engine is not read", other));
  }
  static const KeyRules rules{
      {R"(^(?:critic|reward[^.]*|distillation|algorithm|data|trainer|actor_rollout_ref\.(?:ref|rollout)))",
       kHarmless},
      {R"(lora_rank|lora\.rank|lora_adapter_path)", Effect::tensors, "frozen_params"},
      // These move the state to the host between steps, and leave the step as it is.
      {R"(lora(?:_[^.]*)?|optimizer_offload|loss_scale_factor|profiler|checkpoint)", kHarmless},
      {"_target_|dist(?:rib|_ckpt)_optim_[^.]*", kHarmless},
      {"offload_policy", Effect::state},
      {"optimizer_impl", Effect::update, "", R"(torch\.optim|torchao\.optim|bitsandbytes\.optim)"},
      {"num_cycles", Effect::schedule, "lr_decay_style", R"(0\.5)"},
      {"zero_indexed_step", Effect::schedule, "lr_warmup_iters", "true"},
      {"fsdp_size", Effect::layout, "", "-1"}};
  draft.key_rules.push_back(&rules);
  settings.define(
      {{"lr", fmt::format("{0}override_optimizer_config.lr {0}lr", optim),
        is_ppo ? "1e-6" : "1e-3"},
       {"lr_warmup_iters", optim + "lr_warmup_steps"},
       {"lr_warmup_fraction", optim + "lr_warmup_steps_ratio"},
       {"train_iters", "trainer.total_training_steps " + optim + "total_training_steps"},
       {"gpus", "trainer.n_gpus_per_node"},
       {"nodes", "trainer.nnodes"}});
  if (names("mcore") || names("megatron")) {
    draft_from_verl_on_megatron(draft, optim, is_ppo ? owner + "megatron." : "engine.");
  } else {
    draft_from_verl_on_fsdp(draft, optim, is_ppo ? owner + "fsdp_config." : "engine.");
  }
  draft.take_world("gpus", "nodes");
  if (settings.has_section("critic.")) draft.notes.emplace_back("these are the actor's settings");
}

}  // namespace optbench::importer
