// From the suites and flags of a command to its list of cases.
#pragma once

#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "lib/import/imported_recipe.h"
#include "lib/suite/case.h"

namespace optbench::suite {

struct Request {
  std::vector<std::string> suites;
  std::map<std::string, std::vector<std::string>> flags;  // as typed, by axis name
  std::vector<std::string> filters;                       // globs on the id; any may match
  bool is_timed = false;
  std::optional<std::string> shard = std::nullopt;  // as "2/5"
  std::optional<std::string> from = std::nullopt;   // a training job's own configuration
  std::vector<std::string> answers = {};            // NAME=VALUE, for what that leaves open
  bool is_planned = false;
};

// It has every `count`th case of a sweep, from the `index`th on.
struct Shard {
  size_t index = 1;
  size_t count = 1;
  std::string sweep = {};                // a hash of all the ids
  std::vector<std::string> others = {};  // the ids in the other shards
};

struct Selection {
  std::vector<Case> cases;
  std::map<std::string, int64_t> dropped;  // impossible combinations, counted by reason
  std::vector<std::filesystem::path> inputs;
  std::optional<Shard> shard;
  std::optional<ImportedRecipe> recipe;
};

// With nothing chosen, the one case of all defaults, instead of the quick suite.
Request or_defaults(Request request);

// Reads every suite and model header, so that bad input is an InputError before anything runs.
Selection select_cases(const Request& request);

}  // namespace optbench::suite
