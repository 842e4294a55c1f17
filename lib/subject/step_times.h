// What a step costs, as its subject measures it.
#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <string_view>

#include "lib/backend/backend.h"

namespace optbench::subject {

// The phase "gradients" is all work on gradients except their sum over data-parallel ranks. "cast"
// covers only conversions that take a pass of their own. "transform" is what a staged rule does
// between its two elementwise passes, with its collectives.
inline constexpr std::array<std::string_view, 8> kPhases{
    "reduce_scatter", "all_reduce", "gradients", "norm",
    "transform",      "update",     "cast",      "all_gather"};

struct StepTimes {
  double seconds = 0;
  // Seconds, in kPhases' order; 0 if a phase is absent.
  std::array<double, kPhases.size()> phases{};
  bool skipped = false;

  // Adds to a phase's time. A name that is not in kPhases is ignored.
  void add(std::string_view phase, double duration);
};

// Times `work` by the back end's clock, and its phases by the ranges named "optbench PHASE".
StepTimes time_on(backend::Backend& backend, const std::function<void()>& work);

struct MemoryUse {
  uint64_t resting = 0;  // parameters, gradients and state
  uint64_t peak = 0;     // the measured peak; 0 if it cannot be measured
};

}  // namespace optbench::subject
