#pragma once

#include <filesystem>

#include "lib/core/errors.h"
#include "lib/workload/model.h"

namespace optbench::workload {

class UnknownArchitecture : public InputError {
 public:
  using InputError::InputError;
};

// The shapes that a Hugging Face config.json implies. Throws InputError, naming the file and key.
Model load_config(const std::filesystem::path& path);

// For stored weights, whose shapes do not tell. It leaves them unknown if the file does not either.
void read_heads(const std::filesystem::path& path, Model& model);

// A config within a word: llama:layers=2+hidden=64+ffn=128+heads=8+vocab=256.
bool is_sized_model(const std::string& text);
Model sized_model(const std::string& text);

}  // namespace optbench::workload
