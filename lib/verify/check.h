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

// The same for a step bound. A rule that reaches over the tensor then needs its means, which are
// measured here if the slice is all of it.
inline reference::Update measured_update_of(const StepHeader& header, const StepSlice& slice) {
  reference::Update update = update_of(header, slice);
  const Storage& storage = slice.tensor->storage;
  if (storage.rule().reach == Reach::tensor &&
      element_count(update.shape) == std::ssize(slice.grad))
    update.means = std::make_shared<reference::TensorMeans>(
        reference::measure(update, slice.grad, slice.before[storage.weight()], slice.before));
  return update;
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
