// What each framework's settings mean, with its defaults. docs/reference/recipes.md lists them.
#pragma once

#include <array>

#include "lib/import/draft.h"

namespace optbench::importer {

enum class Syntax : uint8_t { arguments, yaml_or_json, toml };

struct Framework {
  const char* name;
  const char* option;  // its value of --framework
  // Null for a program that is only recognised, so that its files are not taken for another's.
  void (*draft)(Draft&);
  std::vector<Syntax> syntaxes;
  // Regexes for "key=value", in plain spelling. A file is the framework's if it has a setting for
  // each of them.
  std::vector<const char*> evidence;
  // Whether its YAML reader takes the last value of a key that repeats. OmegaConf refuses the file.
  bool takes_repeated_keys = false;
};

// The values that --framework takes.
std::vector<std::string> framework_options();

// Both throw InputError if there is no such framework, or it is one whose files are not read.
const Framework& framework_named(const std::string& option);
// `is_bare_list` says that the settings are flags, and that no program's name goes with them.
const Framework& framework_of(const Settings& settings, Syntax syntax, bool is_bare_list);

void draft_from_megatron_arguments(Draft& draft);
void draft_from_bridge(Draft& draft);
void draft_from_nemo_2(Draft& draft);
void draft_from_nemo_1(Draft& draft);
void draft_from_deepspeed(Draft& draft);
void draft_from_training_arguments(Draft& draft);
void draft_from_llama_factory(Draft& draft);
void draft_from_axolotl(Draft& draft);
void draft_from_torchtitan(Draft& draft);
void draft_from_torchtune(Draft& draft);
void draft_from_verl(Draft& draft);

// The rules whose keys are PyTorch's in every framework, so that their specs say how to read them.
inline constexpr std::array kPlainRules{Algorithm::adam, Algorithm::sgd, Algorithm::lion};

// Megatron-LM, Megatron-Bridge and NeMo all come down to Megatron Core's settings. This drafts
// every axis from those, but the number of ranks. `sums_in_fp32` tells whether gradients are kept
// in fp32. `further_rule` is the one that the framework has beside kPlainRules.
void draft_from_megatron_core(Draft& draft, const std::function<bool()>& sums_in_fp32,
                              const std::string& further_rule = "muon");
// The part of that which is not the rule or its schedule.
void take_megatron_formats_and_layout(Draft& draft, const std::function<bool()>& sums_in_fp32);
// Has Megatron Core's fields looked up in these sections, under all the names that configs use.
void look_in_configs(Settings& settings, const std::vector<std::string>& sections);
// Gives the fields that Megatron-Bridge's `mixed_precision` sets, if that names a preset.
void imply_bridge_preset(Draft& draft);

// The recipe's model, as a value of --model. Returns none if the settings have no sizes, and throws
// Unresolved if they have only some.
MaybeText megatron_model(Settings& settings);

// The parts of DeepSpeed's file, which may be a section of another framework's settings. That
// framework then supplies the optimizer or the schedule, if the file has none.
void take_deepspeed_optimizer(Draft& draft);
void take_deepspeed_schedule(Draft& draft);
void take_deepspeed_engine(Draft& draft);

// Trainers that step a PyTorch optimizer are read through these fields, which each framework's
// table gives keys and defaults.
// `optimizer` (a class or Hugging Face's name for it), `lr`, `weight_decay`, and each rule's axes.
void take_pytorch_optimizer(Draft& draft);
// `clip_grad`, where none, 0 and infinity all mean off.
void take_pytorch_clipping(Draft& draft);
// `lr_decay_style`, `lr_warmup_iters` or `lr_warmup_fraction`, `train_iters`, and `min_lr` or
// `min_lr_ratio`. `rounds_up` is how the framework makes steps of the fraction.
void take_pytorch_schedule(Draft& draft, bool rounds_up = false);
// `params_dtype`, `main_params_dtype`, `scales_loss` and `loss_scale_window`.
void take_pytorch_formats(Draft& draft);

}  // namespace optbench::importer
