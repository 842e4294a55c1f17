// Real weights in safetensors files.
#pragma once

#include <filesystem>
#include <optional>

#include "lib/workload/model.h"

namespace optbench::workload {

// The folder's index, or its one safetensors file. Throws InputError if the choice is not clear.
std::optional<std::filesystem::path> find_weights(const std::filesystem::path& folder);

// From a safetensors file or an index of shards. The tensors are sorted by name, numbers by value,
// so the sharding does not change a run.
Model load_stored_model(const std::filesystem::path& path);

}  // namespace optbench::workload
