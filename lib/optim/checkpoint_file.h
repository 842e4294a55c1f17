// Reads the file of Optimizer::save_parameter_state without an optimizer to load it into.
#pragma once

#include "lib/optim/saved_state.h"

namespace optbench::optim {

// Whether the file's header says that optbench wrote it, even if the rest is cut short.
bool is_checkpoint_file(const std::filesystem::path& path);

// Throws InputError for another version, or if the checksum does not match.
Progress verified_progress(const SafetensorsReader& file);

}  // namespace optbench::optim
