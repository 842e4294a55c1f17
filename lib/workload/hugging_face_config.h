#pragma once

#include <filesystem>

#include "lib/workload/model.h"

namespace optbench::workload {

// The shapes that a Hugging Face config.json implies. Throws InputError, naming the file and key.
Model load_config(const std::filesystem::path& path);

// For stored weights, whose shapes do not tell. It leaves them unknown if the file does not either.
void read_heads(const std::filesystem::path& path, Model& model);

}  // namespace optbench::workload
