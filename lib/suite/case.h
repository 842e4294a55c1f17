#pragma once

#include <algorithm>
#include <functional>
#include <memory>
#include <set>
#include <string>
#include <vector>

#include "lib/subject/faults/hooks.h"
#include "lib/suite/suite.h"

namespace optbench::suite {

// The pattern that a lossy format must also hold on, unless the gradients were chosen.
inline constexpr const char* kHeavyTailedGrads = "wide";

// One point of a suite, checked and ready to run.
struct Case {
  std::string suite;
  std::string suite_argument;  // the suite's name or file, as the command line gave it
  std::string id;
  AxisValues values;              // every axis, as it was asked for
  std::set<std::string> flagged;  // the axes that the command line or its recipe set
  CaseConfig config;
  std::shared_ptr<const workload::Model> model;
  int64_t steps = 0;
  bool is_timed = false;        // it is a case of `bench`
  bool chose_grads = false;     // a flag or its suite names the gradients, even if as the default
  bool chose_clipping = false;  // a flag, its suite or its recipe sets --clip-grad, to any value
  std::vector<std::string> warnings;  // about settings that have no effect
  std::string why_no_verdict;  // set if the case lacks a setting of its recipe, and so cannot pass
  std::vector<ExpectedFailure> expected_failures;
  // A fault that a test plants by hand. One that --fault names is in `config` instead.
  subject::FaultHooks hooks;
  // If set, it supplies the gradients, in place of the pattern that `config` names.
  std::function<std::unique_ptr<workload::GradientSource>()> make_gradients;

  // The suite's expectation that this check fails; null if it has none.
  const ExpectedFailure* expected_failure(std::string_view check) const {
    const auto found = std::ranges::find(expected_failures, check, &ExpectedFailure::check);
    return found == expected_failures.end() ? nullptr : &*found;
  }
};

// Replaces the `world` axis by the `dp` that it implies. Throws InputError if the other axes give
// the layout another size.
AxisValues with_world_applied(AxisValues given);

// `given`, with the default of every axis that it lacks.
AxisValues with_defaults(const AxisValues& given);

// Throws InputError, with the reason, for a combination that cannot exist.
CaseConfig config_of(const AxisValues& values);

// A case's id names its suite and only the axes that are not at their default, so that a new axis
// renames no case.
std::string id_of(const std::string& suite, const AxisValues& values);

// Resolves `--steps auto`.
int64_t steps_of(const CaseConfig& config, int64_t elements);

// `text`, quoted so that a shell reads it as one word.
std::string shell_word(const std::string& text);

// A shell command that runs just this case, with `resolved` values. One that is expected to fail
// goes through its suite instead, which holds the expectation.
std::string command_for(const Case& test, const AxisValues& resolved);

}  // namespace optbench::suite
