// Megatron Core's settings, under its own field names. Megatron-LM, Megatron-Bridge and NeMo all
// come down to them.
#pragma once

#include "lib/import/draft.h"

namespace optbench::importer {

// Drafts every axis but the number of ranks. `sums_in_fp32` tells whether gradients are kept in
// fp32.
void draft_from_megatron_core(Draft& draft, const std::function<bool()>& sums_in_fp32);

// The recipe's model, as a value of --model. Returns none if the settings have no sizes, and throws
// Unresolved if they have only some.
MaybeText megatron_model(Settings& settings);

}  // namespace optbench::importer
