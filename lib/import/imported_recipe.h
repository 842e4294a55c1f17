// --from: axis values out of a training job's own configuration.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

#include "lib/suite/axes/axis.h"

namespace optbench::suite {

// It decides what becomes of the recipe's model and layout. `settings_only` is for where a suite, a
// trace or another subject has a say in those.
enum class RecipeUse : uint8_t { run, bench, plan, settings_only };

struct ImportedValue {
  enum class Source : uint8_t { file, framework, stand_in };

  std::string axis;
  std::string value;
  Source source;
  std::vector<std::string> keys;  // as the file writes them
};

struct ImportedRecipe {
  std::filesystem::path file;
  std::string framework;
  std::vector<ImportedValue> taken = {};
  std::vector<std::string> replaced = {};  // keys for which a flag or an answer speaks
  std::vector<std::string> ignored = {};
  std::vector<std::string> notes = {};
  std::vector<std::string> warnings = {};  // about what its cases cannot show
  std::vector<std::filesystem::path> inputs = {};
};

// `answers` are NAME=VALUE. An axis in `flags` is left to them. Throws InputError, naming each
// value that is needed and not known, and how to give it.
ImportedRecipe import_recipe(const std::filesystem::path& file,
                             const std::vector<std::string>& answers, const AxisLists& flags,
                             RecipeUse use);

}  // namespace optbench::suite
