// Converts an optimizer's Progress to and from the text metadata of its checkpoints.
#pragma once

#include "lib/core/io/safetensors.h"
#include "lib/optim/state_dict.h"

namespace optbench::optim {

inline constexpr const char* kCommonStepKey = "common_step";

// Each throws InputError or one of the JSON library's exceptions.
Metadata metadata_of(const Progress& progress);
Progress progress_from(const Metadata& metadata);

}  // namespace optbench::optim
