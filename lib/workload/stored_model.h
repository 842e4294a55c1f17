// Real weights in safetensors files.
#pragma once

#include <filesystem>
#include <optional>

#include "lib/workload/model.h"

namespace optbench::workload {

// Throws InputError, saying how to convert the file, if its extension is that of a PyTorch pickle.
// Loading a pickle runs the code in it, so none is ever opened.
void refuse_pickle(const std::filesystem::path& path);

// The folder's index of shards, or else its one safetensors file; none if it has neither. Throws
// InputError if it has several and none has the usual name.
std::optional<std::filesystem::path> find_weights(const std::filesystem::path& folder);

// Loads a safetensors file or an index of shards. The tensors are sorted by name, numbers by value,
// so the sharding does not change a run.
Model load_stored_model(const std::filesystem::path& path);

}  // namespace optbench::workload
