// What each framework's settings mean, with its defaults. docs/from.md lists them.
#pragma once

#include "lib/import/draft.h"

namespace optbench::importer {

void draft_from_megatron_arguments(Draft& draft);
void draft_from_bridge(Draft& draft);
void draft_from_nemo_2(Draft& draft);
void draft_from_nemo_1(Draft& draft);
void draft_from_deepspeed(Draft& draft);

// Megatron-LM, Megatron-Bridge and NeMo all come down to Megatron Core's settings. This drafts
// every axis from those, but the number of ranks. `sums_in_fp32` tells whether gradients are kept
// in fp32.
void draft_from_megatron_core(Draft& draft, const std::function<bool()>& sums_in_fp32);

// The recipe's model, as a value of --model. Returns none if the settings have no sizes, and throws
// Unresolved if they have only some.
MaybeText megatron_model(Settings& settings);

}  // namespace optbench::importer
