#pragma once

#include <filesystem>

#include "lib/workload/model.h"

namespace optbench::workload {

// The shapes that a Hugging Face config.json implies. Throws InputError, naming the file and key.
Model load_config(const std::filesystem::path& path);

}  // namespace optbench::workload
