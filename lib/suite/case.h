#pragma once

#include <memory>
#include <set>
#include <string>
#include <vector>

#include "lib/suite/suite.h"

namespace optbench::suite {

// The pattern that a lossy format must also hold on, unless the gradients were chosen.
inline constexpr const char* kHeavyTailedGrads = "wide";

// One point of a suite, checked and ready to run.
struct Case {
  std::string suite;
  std::string suite_argument;  // its name or its file
  std::string id;
  AxisValues values;              // every axis, as it was asked for
  std::set<std::string> flagged;  // the axes that the command line or its recipe set
  CaseConfig config;
  std::shared_ptr<const workload::Model> model;
  int64_t steps = 0;
  bool is_timed = false;
  bool chose_grads = false;  // a flag or its suite names the gradients, even if as the default
  std::vector<std::string> warnings;  // about settings that have no effect
  std::vector<ExpectedFailure> expected_failures;
};

// Without `world`, and with the dp that it implies. Throws InputError if the layout has another
// size.
AxisValues with_world_applied(AxisValues given);

// The defaults, under `given`.
AxisValues with_defaults(const AxisValues& given);

// Throws InputError, with the reason, for a combination that cannot exist.
CaseConfig config_of(const AxisValues& values);

// The suite and the axes that are not at their default, so that a new axis renames nothing.
std::string id_of(const std::string& suite, const AxisValues& values);

// Resolves `--steps auto`.
int64_t steps_of(const CaseConfig& config, int64_t elements);

std::string shell_word(const std::string& text);

// A shell command that runs just this case, with `resolved` values. One that is expected to fail
// goes through its suite instead, which holds the expectation.
std::string command_for(const Case& test, const AxisValues& resolved);

}  // namespace optbench::suite
