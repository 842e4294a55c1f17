#pragma once

#include "lib/step/step.h"
#include "lib/verify/findings.h"

namespace optbench::verify {

using subject::RunLayout;
using subject::StepHeader;
using subject::StepSlice;

// Moments first: a wrong moment also makes a wrong weight, and is the better clue.
inline constexpr std::array kCausalOrder{OPTBENCH_MOMENTS(OPTBENCH_SLOT) Slot::master, Slot::param};

inline bool is_updated(const StepHeader& header, const StepSlice& slice) {
  return header.updates(slice.range.tensor);
}

inline reference::Update update_of(const StepHeader& header, const StepSlice& slice) {
  return header.update(*slice.tensor, slice.range.tensor);
}

// A wrong value of the whole step, such as its norm.
inline Failure failure_of_step(const StepHeader& header, std::string what, double expected,
                               double actual) {
  return {header.iteration, header.rank, "", 0, std::move(what), expected, actual};
}

// Sees steps and nothing else, so it judges a live subject and a trace alike.
class Check : public subject::StepObserver {
 public:
  // Called once, after the last step; where the layout has peers, on all of them together.
  virtual void conclude(Findings& findings) const = 0;
};

}  // namespace optbench::verify
