// What each framework's settings mean, with its defaults. docs/from.md lists them.
#pragma once

#include <array>

#include "lib/import/draft.h"

namespace optbench::importer {

void draft_from_megatron_arguments(Draft& draft);
void draft_from_bridge(Draft& draft);
void draft_from_nemo_2(Draft& draft);
void draft_from_nemo_1(Draft& draft);
void draft_from_deepspeed(Draft& draft);

// The rules whose keys are PyTorch's in every framework, so that their specs say how to read them.
inline constexpr std::array kPlainRules{Algorithm::adam, Algorithm::sgd, Algorithm::lion};

// Megatron-LM, Megatron-Bridge and NeMo all come down to Megatron Core's settings. This drafts
// every axis from those, but the number of ranks. `sums_in_fp32` tells whether gradients are kept
// in fp32. `further_rule` is the one that the framework has beside kPlainRules.
void draft_from_megatron_core(Draft& draft, const std::function<bool()>& sums_in_fp32,
                              const std::string& further_rule = "muon");

// The recipe's model, as a value of --model. Returns none if the settings have no sizes, and throws
// Unresolved if they have only some.
MaybeText megatron_model(Settings& settings);

}  // namespace optbench::importer
