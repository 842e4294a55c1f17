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

// A setting that changes the job's optimizer, and that optbench cannot reproduce.
struct UnappliedSetting {
  enum class Effect : uint8_t { update, schedule, tensors, state, layout };

  std::string key;  // as the file spells it
  Effect effect;
  std::string reason;
  std::vector<std::string> axes;  // flags for all of these replace it, if there are any
  bool is_allowed = false;        // --allow names it
};

struct ImportedRecipe {
  std::filesystem::path file;
  std::string framework;
  std::vector<ImportedValue> taken = {};
  std::vector<std::string> replaced = {};  // keys that a flag, --set or a stand-in overrides
  std::vector<std::string> ignored = {};   // keys that have no bearing on the optimizer
  std::vector<std::string> notes = {};
  std::vector<std::string> warnings = {};  // added to each case: what the case cannot reproduce
  std::vector<std::filesystem::path> inputs = {};  // the file, and those that it refers to
  std::vector<UnappliedSetting> unapplied = {};

  // Empty unless a setting is unapplied and not allowed. Those with an `irrelevant` effect do not
  // count.
  std::string why_no_verdict(std::initializer_list<UnappliedSetting::Effect> irrelevant = {}) const;
};

}  // namespace optbench::suite
