// transformers' TrainingArguments, and the programs that fill them in: TRL, LLaMA-Factory and
// axolotl.
#include <fmt/format.h>

#include <map>

#include "lib/core/io/user_json.h"
#include "lib/import/frameworks.h"
#include "lib/import/nested_settings.h"

namespace optbench::importer {
namespace {

void define_training_arguments(Draft& draft) {
  draft.settings.look_in({"deepspeed."});
  draft.settings.define({{"optimizer", "optim", "adamw_torch"},
                         {"lr", "learning_rate", "5e-5"},
                         {"weight_decay", "weight_decay", "0"},
                         {"adam_beta1", "adam_beta1", "0.9"},
                         {"adam_beta2", "adam_beta2", "0.999"},
                         {"adam_eps", "adam_epsilon", "1e-8"},
                         {"lion_beta1", "adam_beta1", "0.9"},
                         {"lion_beta2", "adam_beta2", "0.999"},
                         {"clip_grad", "max_grad_norm", "1"},
                         {"decay_policy", "", "megatron"},
                         {"scheduler_name", "lr_scheduler_type", "linear"},
                         {"lr_warmup_iters", "warmup_steps"},
                         {"lr_warmup_fraction", "warmup_ratio"},
                         {"train_iters", "max_steps"},
                         {"bf16", "bf16"},
                         {"fp16", "fp16"},
                         {"scales_loss", "fp16"},
                         {"deepspeed", "deepspeed"},
                         {"fsdp", "fsdp fsdp.0"}});
  static const KeyRules rules{
      {"^(?:adafactor|optim_args|optim_target_modules)", Effect::update},
      // TRL's and Accelerate's own files and flags, which are not read.
      {"^(?:config|config_file|deepspeed_config_file|use_deepspeed|use_fsdp|zero_stage)",
       Effect::update},
      {"^(?:use_peft|lora_enable|load_in_[48]bit|quantization_bit)", Effect::tensors,
       "frozen_params"},
      {"^tune_[^.]*", Effect::tensors, "frozen_params", "true"},
      {"^(?:fsdp_config\\.(?:fsdp_)?(?:offload_params|cpu_offload)|parallelism_config|tp_size)",
       Effect::layout},
      {"^(?:fsdp_config|accelerator_config|dataset[^.]*|fp16_opt_level)", kHarmless}};
  draft.key_rules.push_back(&rules);
}

// Call this only where a known key turns adapters on or off, since that key then decides.
void ignore_adapter_details(Draft& draft) {
  static const KeyRules rules{{"^(?:lora|peft)_[^.]*", kHarmless}};
  draft.key_rules.push_back(&rules);
}

// The Trainer does not clip if max_grad_norm is there and null.
void assume_null_clips_nothing(Settings& settings) {
  if (const Setting* norm = settings.at("max_grad_norm");
      norm && is_null(norm->value.value_or("null")))
    settings.assume("clip_grad", "0");
}

// Gives the schedule's fields from the scheduler's name and its `lr_scheduler_kwargs`. Megatron's
// `constant` has a warm-up, and transformers' has none.
void imply_scheduler(Draft& draft, bool always_warms_up) {
  Settings& settings = draft.settings;
  static const std::map<std::string, std::string> styles{{"linear", "linear"},
                                                         {"polynomial", "linear"},
                                                         {"cosine", "cosine"},
                                                         {"cosine_with_restarts", "cosine"},
                                                         {"cosine_with_min_lr", "cosine"},
                                                         {"constant", "constant"},
                                                         {"constant_with_warmup", "constant"},
                                                         {"inverse_sqrt", "inverse-square-root"},
                                                         {"warmup_stable_decay", "wsd"}};
  const std::string name = settings.word("scheduler_name", "");
  const bool warms_up = settings.is_on("lr_warmup_iters") || settings.is_on("lr_warmup_fraction");
  const auto style = styles.find(name);
  // Without a warm-up, inverse_sqrt has a time scale of its own.
  if (style == styles.end() || (name == "inverse_sqrt" && !warms_up))
    return draft.leave_if_on("scheduler_name", Effect::schedule, "lr_decay_style");
  settings.imply_from("lr_decay_style", style->second, "scheduler_name");
  settings.define({{"num_cycles", "lr_scheduler_kwargs.num_cycles"}});
  draft.leave_unless("num_cycles", name == "cosine_with_restarts" ? "1" : "0.5", Effect::schedule,
                     "lr_decay_style");
  if (name == "constant" && !always_warms_up) {
    for (const char* field : {"lr_warmup_iters", "lr_warmup_fraction"})
      settings.imply_from(field, "0", "scheduler_name");
  } else if (name == "polynomial") {
    settings.define(
        {{"min_lr", "lr_scheduler_kwargs.lr_end", "1e-7"}, {"power", "lr_scheduler_kwargs.power"}});
    draft.leave_unless("power", "1", Effect::schedule, "lr_decay_style");
  } else if (name == "cosine_with_min_lr") {
    settings.define({{"min_lr", "lr_scheduler_kwargs.min_lr"},
                     {"min_lr_ratio", "lr_scheduler_kwargs.min_lr_rate"}});
  } else if (name == "warmup_stable_decay") {
    settings.define({{"lr_wsd_decay_iters", "lr_scheduler_kwargs.num_decay_steps"},
                     {"min_lr_ratio", "lr_scheduler_kwargs.min_lr_ratio"},
                     {"decay_type", "lr_scheduler_kwargs.decay_type", "cosine"},
                     {"warmup_type", "lr_scheduler_kwargs.warmup_type"}});
    const std::string shape = settings.word("decay_type", "");
    settings.imply_from("lr_wsd_decay_style", shape == "1-sqrt" ? "minus_sqrt" : shape,
                        "decay_type");
    draft.leave_unless("warmup_type", "linear", Effect::schedule, "lr_warmup_iters");
  }
}

void take_trainer_schedule(Draft& draft, bool rounds_up, bool always_warms_up = false) {
  imply_scheduler(draft, always_warms_up);
  take_pytorch_schedule(draft, rounds_up);
  // This scheduler's warm-up starts from its floor.
  if (draft.settings.word("scheduler_name", "") == "warmup_stable_decay")
    draft.take("lr_warmup_init", [&] { return draft.value_of("min_lr"); });
}

// The job's working folder is not known. It is most often this one, or one above the recipe.
std::filesystem::path find_deepspeed_file(const std::string& name,
                                          const std::filesystem::path& recipe) {
  std::error_code ignored;
  if (std::filesystem::is_regular_file(name, ignored)) return name;
  for (std::filesystem::path folder = std::filesystem::absolute(recipe, ignored);
       folder.has_relative_path();) {
    folder = folder.parent_path();
    if (std::filesystem::is_regular_file(folder / name, ignored)) return folder / name;
  }
  throw Unresolved(
      fmt::format("its DeepSpeed file {} is not in this folder, beside the recipe or above it",
                  quote(name)),
      "deepspeed");
}

// Adds the DeepSpeed file's keys under "deepspeed.", where those of an inline one already are.
// Returns whether there are any.
bool add_deepspeed_file(Draft& draft) {
  Settings& settings = draft.settings;
  const MaybeText name = settings.text("deepspeed");
  if (name && !is_off(*name)) {
    const std::filesystem::path file = find_deepspeed_file(*name, draft.inputs.front());
    draft.inputs.push_back(file);
    draft.notes.push_back(
        fmt::format("DeepSpeed's settings are those of {}", quote(file.string())));
    add_nested(Json{{"deepspeed", read_json_object(file)}}, settings.answers(), settings);
  }
  return settings.has_section("deepspeed.");
}

// Fills in the DeepSpeed file's `auto` values, as the Trainer does.
void imply_auto_values(Settings& settings) {
  const auto fill = [&](const std::string& key, const std::string& field) {
    settings.imply_from(key, settings.word(field, "false"), field);
  };
  for (const auto& [key, field] : {std::pair{"gradient_clipping", "clip_grad"},
                                   {"optimizer.params.lr", "lr"},
                                   {"optimizer.params.eps", "adam_eps"},
                                   {"optimizer.params.weight_decay", "weight_decay"},
                                   {"scheduler.params.warmup_max_lr", "lr"}}) {
    if (settings.is_auto(settings.key_of(key))) fill(key, field);
  }
  for (const std::string dtype : {"bf16", "fp16"}) {
    const std::string key = settings.key_of(dtype + ".enabled");
    if (settings.is_auto(key) || settings.at(key) == nullptr) fill(dtype + ".enabled", dtype);
  }
  if (settings.is_auto("deepspeed.optimizer.params.betas")) {
    settings.imply("optimizer.params.betas", "null", "");
    fill("optimizer.params.betas.0", "adam_beta1");
    fill("optimizer.params.betas.1", "adam_beta2");
  }
  if (settings.is_auto("deepspeed.scheduler.params.warmup_min_lr"))
    settings.imply("scheduler.params.warmup_min_lr", "0", "");
  const double total = settings.real("train_iters").value_or(0);
  if (settings.is_auto("deepspeed.scheduler.params.total_num_steps") && total > 0)
    fill("scheduler.params.total_num_steps", "train_iters");
  double warmup = settings.real("lr_warmup_iters").value_or(0);
  const char* source = warmup > 0 ? "lr_warmup_iters" : "lr_warmup_fraction";
  if (warmup < 1) warmup = settings.real(source).value_or(0) * total;
  if (settings.is_auto("deepspeed.scheduler.params.warmup_num_steps") &&
      (warmup > 0 || !settings.is_on(source)))
    settings.imply_from("scheduler.params.warmup_num_steps",
                        number_text(std::max(1.0, std::ceil(warmup))), source);
}

// `take_formats` drafts the dtypes of a job that DeepSpeed does not run.
void draft_from_trainer(Draft& draft, bool rounds_up, const std::function<void()>& take_formats) {
  Settings& settings = draft.settings;
  const bool has_deepspeed = add_deepspeed_file(draft);
  // Where DeepSpeed's sections win, these have no effect.
  for (const char* field : {"optimizer", "lr", "weight_decay", "adam_beta1", "adam_beta2",
                            "adam_eps", "clip_grad", "scheduler_name", "lr_warmup_fraction"})
    settings.is_on(field);
  if (has_deepspeed) imply_auto_values(settings);
  if (settings.has_section("deepspeed.optimizer.")) {
    take_deepspeed_optimizer(draft);
  } else {
    take_pytorch_optimizer(draft);
  }
  if (settings.has_section("deepspeed.scheduler.")) {
    take_deepspeed_schedule(draft);
  } else {
    take_trainer_schedule(draft, rounds_up);
  }
  if (has_deepspeed) return take_deepspeed_engine(draft);
  take_pytorch_clipping(draft);
  take_formats();
  take_pytorch_formats(draft);
  draft.take("use_distributed_optimizer", [&]() -> MaybeText {
    if (!settings.is_on("fsdp") || settings.word("fsdp", "").starts_with("no_shard"))
      return std::nullopt;
    draft.note_only_state_is_sharded("FSDP");
    return "true";
  });
  if (const Setting* fsdp = settings.at("fsdp");
      fsdp && lowercase(fsdp->value.value_or("")).find("offload") != std::string::npos)
    draft.leave("fsdp", Effect::layout, "it offloads the weights and the step to the host");
}

// Whether FSDP updates an fp32 copy of 16-bit weights depends on its version and on Accelerate's.
void leave_fsdp_master_open(Draft& draft) {
  Settings& settings = draft.settings;
  if (!settings.is_on("fsdp")) return;
  if (dtype_spelt(settings.word("params_dtype", "fp32")) == DType::fp32) return;
  settings.assume("main_params_dtype", "fp32");
  draft.leave("fsdp", Effect::state,
              "an fp32 master is assumed, but whether FSDP makes one depends on its release",
              {"main_params_dtype"});
}

// LLaMA-Factory hands the Trainer's settings to mcore_adapter or to Megatron-Bridge. An environment
// variable chooses which, so only their own keys tell them apart.
void draft_from_llama_factory_on_megatron(Draft& draft) {
  Settings& settings = draft.settings;
  const bool is_bridge = std::ranges::any_of(
      std::array{"mixed_precision", "use_packed_sequences", "export_hf_on_finish"},
      [&](const char* key) { return settings.at(key) != nullptr; });
  draft.notes.push_back(fmt::format("its keys are those of a job on {}",
                                    is_bridge ? "Megatron-Bridge" : "mcore_adapter"));
  settings.look_in({""});
  if (is_bridge) {
    for (const char* field :
         {"use_distributed_optimizer", "overlap_param_gather", "overlap_grad_reduce"})
      settings.assume(field, "true");
    settings.assume("preset", "bf16_mixed");
    if (settings.word("stage", "sft") == "pt") settings.assume("min_lr_ratio", "0.1");
    imply_bridge_preset(draft);
  }
  take_pytorch_optimizer(draft);
  take_pytorch_clipping(draft);
  take_trainer_schedule(draft, /*rounds_up=*/true, /*always_warms_up=*/true);
  take_megatron_formats_and_layout(draft, [&] {
    return settings.flag("accumulate_allreduce_grads_in_fp32") ||
           draft.value_of("params_dtype") == "bf16";
  });
}

}  // namespace

void draft_from_training_arguments(Draft& draft) {
  Settings& settings = draft.settings;
  define_training_arguments(draft);
  if (settings.at("use_peft") != nullptr || settings.at("lora_enable") != nullptr)
    ignore_adapter_details(draft);
  assume_null_clips_nothing(settings);
  if (settings.at("dataset_name") != nullptr && settings.at("learning_rate") == nullptr &&
      !settings.answers().for_key("learning_rate"))
    draft.leave("learning_rate", Effect::schedule,
                "it is not given, and each of TRL's trainers has a default of its own", {"lr"});
  // These are TRL's keys. TrainingArguments itself only chooses the dtype of autocast.
  settings.define({{"params_dtype",
                    "dtype torch_dtype model_init_kwargs.dtype model_init_kwargs.torch_dtype"}});
  draft_from_trainer(draft, /*rounds_up=*/true, [&] {
    if (!settings.is_on("params_dtype") && !draft.is_flagged("params_dtype"))
      draft.warnings.emplace_back(
          "the recipe does not say in which dtype the program loads the model, so it is fp32; if "
          "it is bf16, give --params-dtype bf16");
    if (!draft.is_flagged("params_dtype")) leave_fsdp_master_open(draft);
  });
}

void draft_from_llama_factory(Draft& draft) {
  Settings& settings = draft.settings;
  static const KeyRules rules{
      {"^use_(?:galore|apollo|badam|adam_mini)", Effect::state},
      {"^(?:use_muon|loraplus_lr_ratio|extra_config)", Effect::update},
      {"^use_llama_pro|^freeze_(?:language_model|vision_tower|multi_modal_projector)",
       Effect::tensors, "frozen_params"},
      {"^(?:freeze_|loraplus_|badam_|(?:create_new_)?adapter|profiler_)[^.]*", kHarmless}};
  draft.key_rules.push_back(&rules);
  define_training_arguments(draft);
  ignore_adapter_details(draft);
  assume_null_clips_nothing(settings);
  settings.define({{"finetuning_type", "finetuning_type", "lora"}, {"pure_bf16", "pure_bf16"}});
  draft.leave_unless("finetuning_type", "full", Effect::tensors, "frozen_params");
  if (std::ranges::any_of(settings.keys(), [](const std::string& key) {
        return plain_key(key).ends_with("_model_parallel_size") || key == "mixed_precision";
      }))
    return draft_from_llama_factory_on_megatron(draft);
  draft_from_trainer(draft, /*rounds_up=*/true, [&] {
    if (settings.flag("pure_bf16")) settings.imply_from("params_dtype", "bf16", "pure_bf16");
  });
}

void draft_from_axolotl(Draft& draft) {
  Settings& settings = draft.settings;
  static const KeyRules rules{
      {"^(?:adapter|unfrozen_parameters|lisa_n_layers|freeze_mm_modules|spectrum_top_fraction)",
       Effect::tensors, "frozen_params"},
      {"^(?:embedding_lr|embedding_lr_scale|lr_groups|loraplus_lr_ratio)", Effect::update,
       "lr_overrides"},
      // A plugin may freeze layers or filter gradients, unless it only replaces the model's
      // kernels.
      {"^plugins", Effect::update, "", R"(.*\.(?:liger|cut_cross_entropy|kernels|lm_eval)\..*)"},
      {"^(?:relora|jagged_restart_steps)", Effect::schedule},
      {"^(?:tensor_parallel_size|context_parallel_size|expert_parallel_size)", Effect::layout, "",
       "[01]"},
      {"^(?:qlora_|loraplus_|jagged_|merge_lora)[^.]*|^(?:test_datasets|pretraining_dataset)",
       kHarmless}};
  draft.key_rules.push_back(&rules);
  define_training_arguments(draft);
  ignore_adapter_details(draft);
  settings.define({{"optimizer", "optimizer", "adamw_torch_fused"},
                   {"lr", "learning_rate"},
                   {"scheduler_name", "lr_scheduler", "cosine"},
                   {"bfloat16", "bfloat16"},
                   {"float16", "float16"}});
  if (settings.word("scheduler_name", "") == "cosine")
    settings.define({{"min_lr_ratio", "cosine_min_lr_ratio"}});
  if (settings.text("lr_warmup_iters")) {
    settings.is_on("lr_warmup_fraction");
    settings.imply("lr_warmup_fraction", "0", "");
  } else if (!settings.text("lr_warmup_fraction")) {
    constexpr double kShare = 0.03;
    constexpr double kLongest = 100;
    settings.assume("lr_warmup_fraction", number_text(kShare));
    if (kShare * settings.real("train_iters").value_or(0) > kLongest)
      settings.assume("lr_warmup_iters", number_text(kLongest));
  }
  if (settings.has_section("fsdp_config.")) settings.assume("fsdp", "true");
  // `auto`, the default, is bf16 on any GPU that has it.
  const bool is_open = settings.at("bf16") == nullptr || settings.is_auto("bf16");
  if (is_open) settings.imply("bf16", settings.flag("fp16") ? "false" : "true", "");
  if (settings.flag("bfloat16")) settings.imply_from("bf16", "true", "bfloat16");
  draft_from_trainer(draft, /*rounds_up=*/false, [&] {
    // It loads the model in the dtype that it computes in.
    if (settings.is_on("bf16")) {
      settings.imply_from("params_dtype", "bf16", "bf16");
      settings.imply("scales_loss", "false", "");
    } else if (settings.flag("fp16") || settings.flag("float16")) {
      settings.imply_from("params_dtype", "fp16", "fp16");
    }
    leave_fsdp_master_open(draft);
  });
}

}  // namespace optbench::importer
