// What --from took from a *recipe*: a training job's own launch script or configuration file.
// lib/import makes it, and selection treats its values as defaults that flags override.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

namespace optbench::suite {

struct ImportedValue {
  enum class Source : uint8_t {
    file,       // the recipe sets it
    framework,  // it is the framework's default
    stand_in,   // a smaller model or layout that replaces the recipe's
  };

  std::string axis;
  std::string value;
  Source source;
  std::vector<std::string> keys;  // the keys that it comes from, as the file spells them
};

struct ImportedRecipe {
  std::filesystem::path file;
  std::string framework;
  std::vector<ImportedValue> taken = {};
  std::vector<std::string> replaced = {};  // keys that a flag or --set overrides
  std::vector<std::string> ignored = {};   // every other key that gave no value
  std::vector<std::string> notes = {};
  std::vector<std::string> warnings = {};  // added to each case: what the case cannot reproduce
  std::vector<std::filesystem::path> inputs = {};  // the file, and the scripts that it sources
};

}  // namespace optbench::suite
