// Where Megatron-LM, Megatron-Bridge and NeMo keep Megatron Core's settings, and their own
// defaults.
#include <fmt/format.h>
#include <re2/re2.h>

#include "lib/core/dtype.h"
#include "lib/core/text.h"
#include "lib/suite/recipes/frameworks.h"
#include "lib/suite/recipes/megatron_core.h"

namespace optbench::suite {
namespace {

void take_world(Draft& draft, const std::string& per_node, const std::string& nodes) {
  draft.take("world", [&]() -> MaybeText {
    const std::optional<int64_t> each = draft.settings.count(per_node);
    if (!each) return std::nullopt;
    return number_text(static_cast<double>(*each) *
                       static_cast<double>(draft.settings.count(nodes).value_or(1)));
  });
}

// Gives `field` another key, which is tried under each section.
void alias_within(Settings& settings, const std::vector<std::string>& sections,
                  const std::string& field, const std::string& other) {
  std::vector<std::string> keys;
  for (const std::string& section : sections)
    keys.insert(keys.end(), {section + field, section + other});
  settings.alias(field, keys);
}

void look_in_configs(Settings& settings, const std::vector<std::string>& sections) {
  settings.look_in(sections);
  alias_within(settings, sections, "fp8_format", "fp8");
  alias_within(settings, sections, "fp8_param_gather", "fp8_param");
  alias_within(settings, sections, "ddp_bucket_size", "bucket_size");
  alias_within(settings, sections, "num_experts", "num_moe_experts");
  alias_within(settings, sections, "swiglu", "gated_linear_unit");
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

void imply_bridge_preset(Settings& settings) {
  settings.alias("preset", {"mixed_precision"});
  const std::string name = plain_key(settings.word("preset", ""));
  if (name.empty()) return;
  static const RE2 known(
      R"((?:\w+_)??(bf16|fp16)_(?:with_(mxfp8|fp8_(?:delayed|current|subchannel)_scaling)_)?mixed)");
  std::string dtype;
  std::string fp8;
  if (!RE2::FullMatch(name, known, &dtype, &fp8))
    throw Unresolved(fmt::format("mixed_precision: unknown preset {}; {}", quote(name),
                                 suggest(name, {"bf16_mixed", "fp16_mixed", "bf16_with_mxfp8_mixed",
                                                "bf16_with_fp8_delayed_scaling_mixed",
                                                "bf16_with_fp8_current_scaling_mixed",
                                                "bf16_with_fp8_subchannel_scaling_mixed"})),
                     "mixed_precision");
  static const std::map<std::string, std::string> recipes{{"", "delayed"},
                                                          {"mxfp8", "mxfp8"},
                                                          {"fp8_delayed_scaling", "delayed"},
                                                          {"fp8_current_scaling", "tensorwise"},
                                                          {"fp8_subchannel_scaling", "blockwise"}};
  const std::string& recipe = recipes.at(fp8);
  const auto truth = [](bool holds) { return holds ? "true" : "false"; };
  const std::string format = fp8 == "mxfp8" ? "e4m3" : "hybrid";
  const std::map<std::string, std::string> implied{
      {"bf16", truth(dtype == "bf16")},
      {"fp16", truth(dtype == "fp16")},
      {"grad_reduce_in_fp32", truth(dtype == "bf16")},
      {"fp8_format", fp8.empty() ? "false" : format},
      {"fp8_recipe", recipe},
      {"fp8_param_gather", truth(recipe != "blockwise")},
      {"fp8_amax_history_len", "1024"},
      {"fp8_amax_compute_algo", "max"}};
  for (const auto& [field, value] : implied) settings.imply(field, value, "mixed_precision");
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
  const std::string name =
      settings.word("scheduler", settings.has_section(section) ? "cosineannealing" : "");
  std::string style = "constant";
  if (name.find("cosineannealing") != std::string::npos) {
    style = "cosine";
  } else if (name.find("warmupannealing") != std::string::npos) {
    style = "linear";
  } else if (!name.empty() && name.find("warmuppolicy") == std::string::npos) {
    draft.warnings.push_back(
        fmt::format("the recipe's scheduler {} has no counterpart here, so the lr is constant "
                    "after its warm-up",
                    quote(name)));
  }
  if (const Setting* named = settings.at(section + name_key)) {
    settings.imply("lr_decay_style", style, named->key);
  } else {
    settings.assume("lr_decay_style", style);
  }
}

}  // namespace

void draft_from_megatron_arguments(Draft& draft) {
  Settings& settings = draft.settings;
  // On the command line it is off until asked for, whatever the number of groups.
  settings.assume("group_query_attention", "false");
  settings.alias("nnodes", {"nnodes", "nodes", "num_nodes"});
  settings.alias("nproc_per_node", {"nproc_per_node", "num_gpus"});
  draft_from_megatron_core(draft, [&] {
    return settings.flag("accumulate_allreduce_grads_in_fp32") ||
           (!settings.flag("grad_reduce_in_bf16") && draft.value_of("params_dtype") == "bf16");
  });
  take_world(draft, "nproc_per_node", "nnodes");
}

void draft_from_bridge(Draft& draft) {
  Settings& settings = draft.settings;
  look_in_configs(settings, {"mixed_precision.", "optimizer.", "ddp.", "scheduler.", "model.",
                             "train.", "tokenizer.", "comm_overlap.", "dist."});
  imply_bridge_preset(settings);
  if (settings.has_section("mixed_precision.")) {
    settings.assume("fp8_recipe", "tensorwise");
    settings.alias("sums_in_fp32", {"mixed_precision.grad_reduce_in_fp32"});
  }
  draft_from_megatron_core(draft, [&] {
    return settings.has_section("mixed_precision.") ? settings.flag("sums_in_fp32", true)
                                                    : settings.flag("grad_reduce_in_fp32");
  });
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
  take_nemo_scheduler(draft, "optim.lr_scheduler.", "_target_");
  draft_from_megatron_core(draft, [&] { return settings.flag("grad_reduce_in_fp32", true); });
  take_world(draft, "devices", "num_nodes");
}

void draft_from_nemo_1(Draft& draft) {
  Settings& settings = draft.settings;
  look_in_configs(settings, {"model.optim.", "model.", "trainer."});
  for (const auto& [field, key] : {std::pair{"optimizer", "model.optim.name"},
                                   {"adam_beta1", "model.optim.betas.0"},
                                   {"adam_beta2", "model.optim.betas.1"},
                                   {"adam_eps", "model.optim.eps"},
                                   {"sgd_momentum", "model.optim.momentum"},
                                   {"clip_grad", "trainer.gradient_clip_val"},
                                   {"initial_loss_scale", "model.native_amp_init_scale"},
                                   {"loss_scale_window", "model.native_amp_growth_interval"},
                                   {"fp8_param_gather", "model.fp8_params"},
                                   {"vocab_size", "model.override_vocab_size"},
                                   {"overlap_param_gather", "model.optim.overlap_param_sync"}})
    settings.alias(field, {key});
  settings.assume("clip_grad", "0");
  settings.assume("weight_decay", "0");
  const std::string name = settings.word("optimizer", "");
  if (name.find("distributed") != std::string::npos)
    settings.imply("use_distributed_optimizer", "true", "model.optim.name");
  if (name == "adam") settings.imply("decoupled_weight_decay", "false", "model.optim.name");
  // Without O2, the weights stay in fp32 and only the products are narrowed.
  if (settings.flag("megatron_amp_o2", true)) imply_precision(settings, "trainer.precision");
  take_nemo_scheduler(draft, "model.optim.sched.", "name");
  draft_from_megatron_core(
      draft, [&] { return dtype_spelt(settings.word("grad_sync_dtype", "fp32")) == DType::fp32; });
  take_world(draft, "devices", "num_nodes");
}

}  // namespace optbench::suite
