// A model's tensor names and shapes, from the sizes in a Hugging Face config.json.
#pragma once

#include <filesystem>

#include "lib/workload/model.h"

namespace optbench::workload {

// Reads the built-in types itself, and gives any other config to `build`. Keys that do not bear on
// shapes are ignored, and one that is missing has Transformers' default. Throws InputError, naming
// the file and the key.
Model load_config(const std::filesystem::path& path, const ModelBuilder& build);
// Gives the config to `build`, whatever its type.
Model build_config(const std::filesystem::path& path, const ModelBuilder& build);

// Sets the model's numbers of attention heads from a config.json, since the shapes of stored
// weights do not tell them. They stay 0 if the file is missing or does not give them.
void read_heads(const std::filesystem::path& path, Model& model);

// A sized model is a config written as one word:
// llama:layers=2+hidden=64+ffn=128+heads=8+vocab=256.
bool is_sized_model(const std::string& text);
Model sized_model(const std::string& text);

}  // namespace optbench::workload
