// From the suites and flags of a command to its list of cases.
#pragma once

#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "lib/suite/case.h"
#include "lib/suite/imported_recipe.h"

namespace optbench::suite {

// What a command asks for, before any of it is checked.
struct Request {
  std::vector<std::string> suites;                        // built-in names, or paths
  std::map<std::string, std::vector<std::string>> flags;  // values as typed, by axis name
  std::vector<std::string> filters;                       // globs on the id; any may match
  bool is_timed = false;                                  // the command is bench
  std::optional<std::string> shard = std::nullopt;        // as typed, such as "2/5"
  std::optional<ImportedRecipe> recipe = std::nullopt;
  std::string python = "python3";  // the interpreter of --subject-python
};

inline constexpr size_t kMostShards = 100'000;

// One part of a sweep that is split over machines: every `count`th case, from the `index`th on.
struct Shard {
  size_t index = 1;
  size_t count = 1;
  std::string sweep = {};                // a hash of the ids in all the shards
  std::vector<std::string> others = {};  // the ids in the other shards
};

struct Selection {
  std::vector<Case> cases;
  std::map<std::string, int64_t> dropped;     // impossible combinations, counted by reason
  std::vector<std::filesystem::path> inputs;  // the files read, which no output may replace
  std::optional<Shard> shard;
  std::optional<ImportedRecipe> recipe;
};

// The request's flags, with each value checked and in its canonical spelling. Throws InputError.
AxisLists parse_flags(const Request& request);

// Makes a request that chooses nothing select the one case of all defaults, not the quick suite.
Request or_defaults(Request request);

// Reads every suite and model header, so that bad input is an InputError before anything runs.
Selection select_cases(const Request& request);

}  // namespace optbench::suite
