// The coefficients that a group of Muon's settings names. Their tables are in the rule's spec.
#pragma once

#include <vector>

#include "lib/core/hyperparameters.h"

namespace optbench {

// One iteration makes a X + (b A + c A A) X of X, where A = X X'.
struct NewtonSchulzStep {
  double a;
  double b;
  double c;

  bool operator==(const NewtonSchulzStep&) const = default;
};

std::vector<NewtonSchulzStep> newton_schulz_steps(const Hyperparameters& muon);

}  // namespace optbench
