// Where Megatron-LM, Megatron-Bridge and NeMo keep Megatron Core's settings, and their own
// defaults.
#include <fmt/format.h>
#include <fmt/ranges.h>
#include <re2/re2.h>

#include <cmath>
#include <map>
#include <tuple>
#include <utility>

#include "lib/core/dtype.h"
#include "lib/core/text.h"
#include "lib/import/frameworks.h"

namespace optbench::importer {
namespace {

// A whole configuration names its classes. Any other is laid over a recipe in Python, whose values
// are not known.
void leave_python_defaults(Draft& draft, const std::string& class_key) {
  if (draft.settings.at(class_key) != nullptr) return;
  std::vector<std::string> assumed;
  for (const char* axis :
       {"params_dtype", "adam_beta2", "adam_eps", "weight_decay", "lr_decay_style"}) {
    const DraftValue* taken = draft.find(axis);
    if (taken != nullptr && taken->keys.empty()) assumed.emplace_back(axis);
  }
  if (!assumed.empty())
    draft.leave("recipe", Effect::update,
                "the file only changes a recipe in Python, which may set other defaults; the YAML "
                "that a run saves has every value",
                assumed);
}

// From Lightning's bf16-mixed, 16 or 32-true. Gives the dtype of the parameters, if it says.
void imply_precision(Settings& settings, const std::string& key) {
  settings.alias("precision", {key});
  settings.used_keys();
  const std::string word = settings.word("precision", "");
  if (word.empty()) return;
  static const RE2 known("(bf16|(?:fp)?16|(?:fp)?32)(?:[-_](?:mixed|true))?");
  std::string bits;
  if (!RE2::FullMatch(word, known, &bits))
    throw Unresolved(fmt::format("{}: {} is not bf16-mixed, 16-mixed or 32", key, quote(word)),
                     key);
  const std::string source = settings.used_keys().front();
  settings.imply("bf16", bits == "bf16" ? "true" : "false", source);
  settings.imply("fp16", bits == "16" || bits == "fp16" ? "true" : "false", source);
}

// NeMo's schedulers are classes, whose names end as NeMo 1 spells them.
void take_nemo_scheduler(Draft& draft, const std::string& section, const std::string& name_key) {
  Settings& settings = draft.settings;
  settings.alias("scheduler", {section + name_key});
  settings.alias("lr_warmup_iters", {section + "warmup_steps"});
  settings.alias("lr_warmup_fraction", {section + "warmup_ratio"});
  settings.alias("min_lr", {section + "min_lr"});
  settings.alias("constant_steps", {section + "constant_steps"});
  settings.alias("train_iters", {"trainer.max_steps", section + "max_steps"});
  // Its ratio is of all the steps, and Megatron's fraction of those up to the end of the decay.
  if (settings.is_on("constant_steps") && settings.is_on("lr_warmup_fraction") &&
      settings.real("train_iters").value_or(0) > 0) {
    const double steps =
        settings.real("lr_warmup_fraction").value_or(0) * settings.real("train_iters").value_or(0);
    settings.imply_from("lr_warmup_iters", number_text(std::floor(steps)), "lr_warmup_fraction");
    settings.imply("lr_warmup_fraction", "null", "");
  }
  // NeMo also runs a job that ends within its warm-up, where Megatron refuses one.
  settings.assume("constant_steps", "0");
  const std::string name =
      settings.word("scheduler", settings.has_section(section) ? "cosineannealing" : "");
  std::string style = "constant";
  if (name.find("cosineannealing") != std::string::npos) {
    style = "cosine";
  } else if (name.find("warmupannealing") != std::string::npos) {
    style = "linear";
  } else if (!name.empty() && name.find("warmuppolicy") == std::string::npos) {
    draft.leave_if_on("scheduler", Effect::schedule, "lr_decay_style");
  }
  if (const Setting* named = settings.at(section + name_key)) {
    settings.imply("lr_decay_style", style, named->key);
  } else {
    settings.assume("lr_decay_style", style);
  }
}

void imply_nemo_1_formats(Draft& draft) {
  Settings& settings = draft.settings;
  imply_precision(settings, "trainer.precision");
  // Without O2, the weights stay in fp32 and only the products are narrowed.
  if (!settings.flag("megatron_amp_o2") && (settings.flag("bf16") || settings.flag("fp16"))) {
    if (settings.flag("fp16")) settings.imply("loss_scale", "dynamic", "trainer.precision");
    for (const char* field : {"bf16", "fp16"}) settings.imply(field, "false", "trainer.precision");
    draft.notes.emplace_back("without model.megatron_amp_O2, the weights are fp32");
  }
  // Apex's distributed Adam keeps its master in the dtype of its moments.
  const std::optional<DType> state = dtype_spelt(settings.word("exp_avg_dtype", "fp32"));
  if (state != DType::fp32)
    settings.imply("main_params_dtype", state == DType::fp16 ? "fp16" : "none",
                   "model.optim.dtype");
  if (settings.flag("store_param_remainders"))
    settings.imply("main_params_dtype", "remainder", "model.optim.store_param_remainders");
  settings.assume("use_precision_aware_optimizer", "true");
  settings.assume("store_param_remainders", "false");
  if (state == DType::fp16 && !settings.flag("with_scaled_states"))
    draft.leave("model.optim.dtype", Effect::state,
                "its fp16 state is not scaled, and here it is, which is more precise",
                {"exp_avg_dtype", "exp_avg_sq_dtype"});
}

// NeMo 1 has fairseq's Adafactor, as transformers does. With relative steps it takes no lr, and
// `min_step` or the warm-up's slope stands where an lr would.
void take_nemo_1_adafactor(Draft& draft) {
  Settings& settings = draft.settings;
  draft.take("adafactor_form", [] { return "transformers"; });
  for (const auto& [field, key, usual] : {std::tuple{"beta2_decay", "decay_rate", "-0.8"},
                                          {"eps1", "eps.0", "1e-30"},
                                          {"eps2", "eps.1", "1e-3"},
                                          {"d", "clip_threshold", "1"},
                                          {"beta1", "beta1", "0"},
                                          {"scale_parameter", "scale_parameter", "true"},
                                          {"relative_step", "relative_step", "true"},
                                          {"warmup_init", "warmup_init", "false"}}) {
    const std::string path = key;
    draft.take(fmt::format("adafactor_{}", field), [&, fallback = usual] {
      if (path.starts_with("eps.") && settings.text("eps"))
        throw Unresolved("model.optim.eps: it must be two numbers");
      return settings.word(path, fallback);
    });
  }
  if (draft.find("adafactor_relative_step")->value != "true") return;
  draft.drop("lr");
  draft.take("lr", [&]() -> std::string {
    if (settings.text("lr"))
      throw Unresolved("NeMo refuses an lr beside Adafactor's relative_step");
    if (settings.flag("warmup_init")) return "1e-6";
    return settings.word("min_step", "0.01");
  });
}

}  // namespace

void look_in_configs(Settings& settings, const std::vector<std::string>& sections) {
  settings.look_in(sections);
  std::map<std::string, std::vector<std::string>> others{
      {"fp8_format", {"fp8"}},
      {"fp8_param_gather", {"fp8_param", "fp8_params"}},
      {"ddp_bucket_size", {"bucket_size"}},
      {"num_experts", {"num_moe_experts"}},
      {"swiglu", {"gated_linear_unit"}},
      {"initial_loss_scale", {"fp16_initial_loss_scale"}},
      {"min_loss_scale", {"fp16_min_loss_scale"}},
      {"loss_scale", {"fp16_loss_scale"}},
      {"loss_scale_window", {"fp16_loss_scale_window"}},
      {"hysteresis", {"fp16_hysteresis"}}};
  for (const Algorithm algorithm : kPlainRules) {
    for (const FieldSpec& field : rule_of(algorithm).fields) {
      if (field.index)
        others[field.axis] = {field.name, fmt::format("{}.{}", field.key, *field.index)};
      if (!field.index && field.axis != field.key) others[field.axis] = {field.key};
    }
  }
  for (const auto& [field, names] : others) {
    std::vector<std::string> keys;
    for (const std::string& section : sections) {
      keys.push_back(section + field);
      for (const std::string& name : names) keys.push_back(section + name);
    }
    settings.alias(field, keys);
  }
}

void imply_bridge_preset(Draft& draft) {
  Settings& settings = draft.settings;
  settings.alias("preset", {"mixed_precision"});
  const std::string name = plain_key(settings.word("preset", ""));
  if (name.empty()) return;
  static const RE2 known(
      R"((?:\w+_)??(bf16|fp16)_(?:with_(mxfp8|nvfp4|fp8_(?:delayed|current|subchannel)_scaling)_)?mixed)");
  std::string dtype;
  std::string fp8;
  if (!RE2::FullMatch(name, known, &dtype, &fp8))
    throw Unresolved(fmt::format("mixed_precision: unknown preset {}; {}", quote(name),
                                 suggest(name, {"bf16_mixed", "fp16_mixed", "bf16_with_mxfp8_mixed",
                                                "bf16_with_fp8_delayed_scaling_mixed",
                                                "bf16_with_fp8_current_scaling_mixed",
                                                "bf16_with_fp8_subchannel_scaling_mixed"})),
                     "mixed_precision");
  if (fp8 == "nvfp4") {
    draft.leave("fp4", Effect::state, "its preset keeps the weights in FP4");
    fp8.clear();
  }
  if (fp8 == "fp8_current_scaling")
    draft.leave("first_last_layers_bf16", Effect::state, "its preset keeps some layers out of FP8");
  static const std::map<std::string, std::string> recipes{{"", "tensorwise"},
                                                          {"mxfp8", "mxfp8"},
                                                          {"fp8_delayed_scaling", "delayed"},
                                                          {"fp8_current_scaling", "tensorwise"},
                                                          {"fp8_subchannel_scaling", "blockwise"}};
  // Whatever its name says, this preset is blockwise.
  const std::string recipe = name.starts_with("nanov2_") ? "blockwise" : recipes.at(fp8);
  const auto truth = [](bool holds) { return holds ? "true" : "false"; };
  const std::string format = fp8 == "mxfp8" ? "e4m3" : "hybrid";
  const std::map<std::string, std::string> implied{
      {"bf16", truth(dtype == "bf16")},
      {"fp16", truth(dtype == "fp16")},
      {"grad_reduce_in_fp32", truth(dtype == "bf16")},
      {"fp8_format", fp8.empty() ? "false" : format},
      {"fp8_recipe", recipe},
      {"fp8_param_gather", truth(fp8 != "fp8_subchannel_scaling")},
      {"fp8_amax_history_len", "1024"},
      {"fp8_amax_compute_algo", "max"}};
  for (const auto& [field, value] : implied) settings.imply_from(field, value, "preset");
}

void draft_from_megatron_arguments(Draft& draft) {
  Settings& settings = draft.settings;
  // On the command line it is off until asked for, whatever the number of groups.
  settings.assume("group_query_attention", "false");
  // The flag's default is not OptimizerConfig's.
  settings.assume("muon_momentum", "0.9");
  // slime sets these itself, over any flag.
  if (settings.at("num_rollout") != nullptr || settings.at("actor_num_nodes") != nullptr) {
    settings.assume("params_dtype", "bf16");
    settings.assume("use_distributed_optimizer", "true");
  }
  settings.alias("nnodes", {"nnodes", "nodes", "num_nodes"});
  settings.alias("nproc_per_node", {"nproc_per_node", "num_gpus"});
  draft_from_megatron_core(draft, [&] {
    if (draft.value_of("params_dtype") == "bf16") return !settings.flag("grad_reduce_in_bf16");
    return settings.flag("accumulate_allreduce_grads_in_fp32");
  });
  draft.take_world("nproc_per_node", "nnodes");
}

void draft_from_bridge(Draft& draft) {
  Settings& settings = draft.settings;
  look_in_configs(settings, {"mixed_precision.", "optimizer.", "ddp.", "scheduler.", "model.",
                             "train.", "tokenizer.", "comm_overlap.", "dist."});
  static const KeyRules rules{{R"(^optimizer\.finetune_lr)", Effect::update, "lr"}};
  draft.key_rules.push_back(&rules);
  imply_bridge_preset(draft);
  if (settings.has_section("mixed_precision.")) {
    settings.assume("fp8_recipe", "tensorwise");
    settings.alias("sums_in_fp32", {"mixed_precision.grad_reduce_in_fp32"});
  }
  draft_from_megatron_core(draft, [&] {
    return settings.has_section("mixed_precision.") ? settings.flag("sums_in_fp32", true)
                                                    : settings.flag("grad_reduce_in_fp32");
  });
  leave_python_defaults(draft, "optimizer._target_");
}

void draft_from_nemo_2(Draft& draft) {
  Settings& settings = draft.settings;
  look_in_configs(settings,
                  {"trainer.plugins.", "trainer.plugins.0.", "optim.config.", "trainer.strategy.",
                   "trainer.strategy.ddp.", "model.config.", "data."});
  settings.alias("devices", {"trainer.devices"});
  settings.alias("num_nodes", {"trainer.num_nodes"});
  // A file that does not name the class only changes a stock recipe, whose values hold otherwise.
  if (settings.at("optim.config._target_") == nullptr) {
    for (const auto& [field, value] : {std::pair{"weight_decay", "0.1"},
                                       {"adam_beta2", "0.95"},
                                       {"adam_eps", "1e-5"},
                                       {"use_distributed_optimizer", "true"},
                                       {"params_dtype", "bf16"}})
      settings.assume(field, value);
  }
  for (const char* key :
       {"trainer.precision", "trainer.plugins.0.precision", "trainer.plugins.precision"})
    imply_precision(settings, key);
  static const KeyRules rules{
      {R"(^optim\.lr_scheduler\.interval)", Effect::schedule, "", "step"},
      {R"(^optim\.lr_scheduler\.frequency)", Effect::schedule, "", "1"},
      {R"(^optim\.lr_scheduler\.monitor|^trainer\.callbacks|^resume|setup_optimizers|store_optimizer_states)",
       kHarmless}};
  draft.key_rules.push_back(&rules);
  take_nemo_scheduler(draft, "optim.lr_scheduler.", "_target_");
  draft_from_megatron_core(draft, [&] { return settings.flag("grad_reduce_in_fp32", true); });
  leave_python_defaults(draft, "optim.config._target_");
  draft.take_world("devices", "num_nodes");
}

void draft_from_nemo_1(Draft& draft) {
  Settings& settings = draft.settings;
  look_in_configs(settings, {"model.optim.", "model.", "trainer."});
  for (const auto& [field, key] : {std::pair{"optimizer", "model.optim.name"},
                                   {"sgd_momentum", "model.optim.momentum"},
                                   {"clip_grad", "trainer.gradient_clip_val"},
                                   {"decoupled_weight_decay", "model.optim.adam_w_mode"},
                                   {"exp_avg_dtype", "model.optim.dtype"},
                                   {"exp_avg_sq_dtype", "model.optim.dtype"},
                                   {"initial_loss_scale", "model.native_amp_init_scale"},
                                   {"loss_scale_window", "model.native_amp_growth_interval"},
                                   {"vocab_size", "model.override_vocab_size"},
                                   {"tokenizer_type", "model.tokenizer.type"},
                                   {"add_bias_linear", "model.bias"},
                                   {"overlap_param_gather", "model.optim.overlap_param_sync"}})
    settings.alias(field, {key});
  const std::string name = settings.word("optimizer", "");
  settings.assume("clip_grad", "0");
  settings.assume("sgd_momentum", "0");
  settings.assume("weight_decay", name == "adamw" ? "0.01" : "0");
  if (name == "adam") settings.imply("decoupled_weight_decay", "false", "model.optim.name");
  if (name.find("distributed") != std::string::npos)
    settings.imply("use_distributed_optimizer", "true", "model.optim.name");
  if (settings.flag("do_layer_norm_weight_decay"))
    settings.imply("decay_policy", "all", "model.do_layer_norm_weight_decay");
  static const KeyRules rules{
      {R"(^model\.peft\.peft_scheme)", Effect::tensors, "frozen_params"},
      {R"(^model\.peft|^model\.optim\.sched\.(?:monitor|reduce_on_plateau))", kHarmless},
      {R"(^model\.optim\.sched\.last_epoch)", Effect::schedule, "", "-1"},
      {R"(^trainer\.gradient_clip_algorithm)", Effect::update, "clip_grad", "norm"}};
  draft.key_rules.push_back(&rules);
  for (const char* field : {"with_scaled_states", "grad_sync_dtype"}) settings.is_on(field);
  imply_nemo_1_formats(draft);
  take_nemo_scheduler(draft, "model.optim.sched.", "name");
  draft_from_megatron_core(
      draft, [&] { return dtype_spelt(settings.word("grad_sync_dtype", "fp32")) == DType::fp32; },
      "adafactor");
  if (name == "adafactor" && draft.uses(name)) take_nemo_1_adafactor(draft);
  draft.take_world("devices", "num_nodes");
}

}  // namespace optbench::importer
