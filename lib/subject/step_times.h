// What a step costs, as its subject measures it.
#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <string_view>

#include "lib/backend/backend.h"

namespace optbench::subject {

// `gradients` is what is done to them besides the sum over data-parallel ranks. `cast` is only for
// conversions that take a pass of their own.
inline constexpr std::array<std::string_view, 7> kPhases{
    "reduce_scatter", "all_reduce", "gradients", "norm", "update", "cast", "all_gather"};

struct StepTimes {
  double seconds = 0;
  std::array<double, kPhases.size()> phases{};  // 0: there is no such phase
  bool skipped = false;

  // A name that is no phase's is ignored.
  void add(std::string_view phase, double duration);
};

// Times `work` by the back end's clock, and its phases by the ranges named "optbench PHASE".
StepTimes time_on(backend::Backend& backend, const std::function<void()>& work);

struct MemoryUse {
  uint64_t resting = 0;  // parameters, gradients and state
  uint64_t peak = 0;     // measured; 0 if it cannot be
};

}  // namespace optbench::subject
