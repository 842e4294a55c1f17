// An optimizer's whole state as a safetensors file; docs/library.md describes it.
#pragma once

#include <filesystem>

#include "lib/optim/engine.h"

namespace optbench::optim {

void save_checkpoint(const Engine& engine, const std::filesystem::path& path);
void load_checkpoint(Engine& engine, const std::filesystem::path& path);

}  // namespace optbench::optim
